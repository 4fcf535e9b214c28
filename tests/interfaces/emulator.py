"""Serves one bucket in memory on 127.0.0.1, at the port that is its argument.

It is gcp-storage-emulator, with what TensorStore needs of Cloud Storage and that package lacks:
each object's generation in a header, and requests that depend on it.
"""

import sys
from http import HTTPStatus

from gcp_storage_emulator import server
from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects


def with_generations(handler):
    def handle(request, response, storage):
        name = request.params.get("object_id") or request.query.get("name", [""])[0]
        try:
            generation = storage.get_file_obj(request.params["bucket_name"], name)["generation"]
            response["x-goog-generation"] = generation
        except NotFound:
            generation = "0"
        if request.query.get("ifGenerationMatch", [generation]) != [generation]:
            response.status = HTTPStatus.PRECONDITION_FAILED
        elif generation != "0" and request.query.get("ifGenerationNotMatch") == [generation]:
            response.status = HTTPStatus.NOT_MODIFIED
        else:
            handler(request, response, storage)

    return handle


if __name__ == "__main__":
    for _, handlers in server.HANDLERS:
        for method, handler in handlers.items():
            if handler in (objects.get, objects.download, objects.insert, objects.delete):
                handlers[method] = with_generations(handler)
    server.create_server("127.0.0.1", int(sys.argv[1]), True, "bucket").run()
