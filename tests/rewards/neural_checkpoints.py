"""Writes small random checkpoints, and scores with them. Run it where unbabel-comet is."""

import json
import sys
from pathlib import Path

import comet.models
import pytorch_lightning
import tokenizers
import torch
import transformers
import yaml

root, segments = Path(sys.argv[1]), json.loads(sys.argv[2])
without_references = [{"src": one["src"], "mt": one["mt"]} for one in segments]
torch.manual_seed(0)


def letters(special, template):
    pieces = [(text, 0.0) for text in [*special, "▁", *"abcdefghijklmnopqrstuvwxyz:"]]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=special.index("<unk>")))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        template, None, [(text, i) for i, text in enumerate(special)]
    )
    return core


encoder = root / "encoder"
transformers.XLMRobertaTokenizerFast(
    tokenizer_object=letters(["<s>", "<pad>", "</s>", "<unk>", "<mask>"], "<s> $A </s>")
).save_pretrained(encoder)
sizes = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
transformers.XLMRobertaConfig(vocab_size=64, initializer_range=0.5, **sizes).save_pretrained(
    encoder
)
common = {
    "pretrained_model": str(encoder),
    "encoder_model": "XLM-RoBERTa",
    "hidden_sizes": [8],
    "load_pretrained_weights": False,
}
models = {
    "comet": comet.models.RegressionMetric(**common),
    "cometkiwi": comet.models.UnifiedMetric(**common, input_segments=["mt", "src"], word_layer=2),
    "xcomet": comet.models.XCOMETMetric(**common, word_layer=2),
}
expected = {}
for name, model in models.items():
    (root / name / "checkpoints").mkdir(parents=True)
    kind = next(key for key, value in comet.models.str2model.items() if value is type(model))
    (root / name / "hparams.yaml").write_text(yaml.dump({"class_identifier": kind}))
    state = {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
    torch.save(
        state | {"pytorch-lightning_version": pytorch_lightning.__version__},
        root / name / "checkpoints/model.ckpt",
    )
    expected[name] = model.predict(
        without_references if name == "cometkiwi" else segments, gpus=0
    ).scores
expected["xcomet without references"] = models["xcomet"].predict(without_references, gpus=0).scores

core = letters(["<pad>", "</s>", "<unk>"], "$A </s>")
transformers.PreTrainedTokenizerFast(
    tokenizer_object=core, pad_token="<pad>", model_input_names=["input_ids", "attention_mask"]
).save_pretrained(root / "metricx")
network = transformers.MT5ForConditionalGeneration(
    transformers.MT5Config(d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
).eval()
network.lm_head.weight.data[250089] = 0


def encode(text):
    return {
        "input_ids": torch.tensor([core.encode(text, add_special_tokens=False).ids]),
        "decoder_input_ids": torch.tensor([[0]]),
    }


# Pointed along one decoder state, the score's row gives values inside the range that is kept.
network.lm_head.weight.data[250089] = network(
    **encode("source: a"), output_hidden_states=True
).decoder_hidden_states[-1][0, 0]
network.save_pretrained(root / "metricx")
for name, layout in {
    "metricx": "source: {src} candidate: {mt} reference: {ref}",
    "metricx_qe": "source: {src} candidate: {mt}",
}.items():
    expected[name] = [
        -network(**encode(layout.format(**one))).logits[0, 0, 250089].clamp(0, 25).item()
        for one in segments
    ]
(root / "expected.json").write_text(json.dumps(expected))
