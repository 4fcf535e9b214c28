"""The flags that say what a command loads and writes: the model, the data and the rewards.

Each docstring here is shown by `--help`, with its first line as the title of a group of flags.
"""

from tunix_like.config.inputs.commands import (
    DryRunArguments,
    ExportArguments,
    GenerateArguments,
    InspectArguments,
    ProfileArguments,
    ReportArguments,
)
from tunix_like.config.inputs.data import DataArguments, TrainingData
from tunix_like.config.inputs.evaluation import EvalArguments, RewardArguments
from tunix_like.config.inputs.models import (
    ClusterArguments,
    CriticArguments,
    ModelArguments,
    ReferenceArguments,
    TeacherArguments,
)

__all__ = [
    "ClusterArguments",
    "CriticArguments",
    "DataArguments",
    "DryRunArguments",
    "EvalArguments",
    "ExportArguments",
    "GenerateArguments",
    "InspectArguments",
    "ModelArguments",
    "ProfileArguments",
    "ReferenceArguments",
    "ReportArguments",
    "RewardArguments",
    "TeacherArguments",
    "TrainingData",
]
