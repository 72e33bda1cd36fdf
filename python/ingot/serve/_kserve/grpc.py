"""The protocol over gRPC. The messages are those that tritonclient ships."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any

import grpc
import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from ingot._errors import Error, InputError
from ingot.serve._access import Access
from ingot.serve._errors import report
from ingot.serve._http import Traffic
from ingot.serve._kserve import metadata, tensors
from ingot.serve._kserve.program import refuse_shared_memory
from ingot.serve._kserve.tensors import Array
from ingot.serve._models import Models

_LARGEST_ARGUMENT = 2**31 - 1
# A stream is read no further while it has this many requests unanswered.
_MOST_IN_STREAM = 256
_CODES: dict[int, Any] = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}
# Where a tensor that is not raw has its elements. 16-bit floats are always raw.
_CONTENTS = {
    "BOOL": "bool",
    **{f"{kind}{bits}": kind.lower() for kind in ("INT", "UINT") for bits in (8, 16, 32)},
    **{name: name.lower() for name in ("INT64", "UINT64", "FP32", "FP64")},
}
# The fields of each answer but those of inference.
_ANSWERS: dict[str, Callable[[Models, Any], metadata.Answer]] = {
    "ServerLive": lambda models, request: {"live": True},
    "ServerReady": lambda models, request: {"ready": models.is_ready},
    "ServerMetadata": lambda models, request: metadata.server(),
    "ModelReady": lambda models, request: {"ready": models.has_ready(request.name, request.version)},
    "ModelMetadata": lambda models, request: metadata.model(models, request.name, request.version),
    "ModelConfig": lambda models, request: {"config": metadata.config(models, request.name, request.version)},
    "ModelStatistics": lambda models, request: metadata.statistics(models, request.name, request.version),
    "RepositoryIndex": lambda models, request: {"models": metadata.index(models)},
    **{
        f"{kind}SharedMemory{action}": lambda models, request: {}
        for kind in ("System", "Cuda")
        for action in ("Status", "Unregister")
    },
}
_WITHOUT_KEY = ("ServerLive", "ServerReady")


def _parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the message is no valid {kind.DESCRIPTOR.name}") from None


def _parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {name: value.WhichOneof("parameter_choice") for name, value in given.items()}
    return {name: getattr(given[name], kind) for name, kind in kinds.items() if kind}


def _from_contents(given: Any, dtype: np.dtype[Any]) -> Array:
    if given.datatype not in _CONTENTS:
        raise InputError(f"input '{given.name}' is {given.datatype}, so it must be in raw_input_contents")
    try:
        array = np.array(list(getattr(given.contents, f"{_CONTENTS[given.datatype]}_contents")), dtype)
    except OverflowError:
        raise InputError(f"input '{given.name}' holds numbers that {dtype} cannot") from None
    return tensors.shaped(given.name, array, given.shape)


def _read_inputs(request: Any) -> dict[str, Array]:
    inputs, raw = {}, request.raw_input_contents
    for number, each in enumerate(request.inputs):
        name, shape = each.name, list(each.shape)
        refuse_shared_memory(each.parameters)
        if name in inputs:
            raise InputError(f"input '{name}' is given twice")
        if raw and (len(raw) != len(request.inputs) or each.HasField("contents")):
            raise InputError("raw_input_contents must have every input, or none")
        dtype = tensors.checked_dtype(name, each.datatype, shape)
        inputs[name] = (
            tensors.from_bytes(name, dtype, shape, raw[number]) if raw else _from_contents(each, dtype)
        )
    return inputs


class Service:
    def __init__(self, models: Models, access: Access, traffic: Traffic) -> None:
        self._models, self._access, self._traffic = models, access, traffic
        # What each open stream is reading, so that draining need not wait for clients to close them.
        self._readers: set[asyncio.Task[None]] = set()
        settings = traffic.settings
        options = {
            "grpc.max_receive_message_length": settings.max_body_size,
            "grpc.max_send_message_length": _LARGEST_ARGUMENT,
            "grpc.max_connection_idle_ms": round(1000 * settings.idle_timeout),
            "grpc.max_allowed_incoming_connections": settings.max_connections,
            "grpc.so_reuseport": 0,  # Or two servers would share a port, and its requests.
        }
        methods = {name: self._unary(self._answering(name), name) for name in _ANSWERS}
        methods["ModelInfer"] = self._unary(self._infer_once, "ModelInfer")
        methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._infer_stream)
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("inference.GRPCInferenceService", methods)],
            options=[(name, min(value, _LARGEST_ARGUMENT)) for name, value in options.items()],
            maximum_concurrent_rpcs=settings.max_connections,
        )

    async def start(self, authority: str) -> int:
        """Returns the port."""
        try:
            port = int(self._server.add_insecure_port(authority))
        except RuntimeError:
            raise Error(f"cannot listen on {authority} for gRPC: see --grpc-port and --no-grpc") from None
        await self._server.start()
        return port

    async def drain(self, seconds: float) -> None:
        for reader in self._readers:
            reader.cancel()
        await self._server.stop(seconds)

    def _check_key(self, context: Any) -> None:
        if self._access.has_key:
            self._access.check_key(str(dict(context.invocation_metadata()).get("authorization", "")).encode())

    async def _abort(self, context: Any, error: Exception) -> None:
        refusal = report(error)
        await context.abort(_CODES.get(refusal.status, grpc.StatusCode.INTERNAL), str(refusal))

    def _unary(self, answer: Callable[[bytes], Awaitable[Any]], name: str) -> Any:
        async def handle(data: bytes, context: Any) -> Any:
            try:
                if name not in _WITHOUT_KEY:
                    self._check_key(context)
                return (await answer(data)).SerializeToString()
            except Exception as error:
                await self._abort(context, error)

        return grpc.unary_unary_rpc_method_handler(handle)

    def _answering(self, name: str) -> Callable[[bytes], Awaitable[Any]]:
        async def answer(data: bytes) -> Any:
            fields = _ANSWERS[name](self._models, _parse(getattr(service_pb2, f"{name}Request"), data))
            return json_format.ParseDict(fields, getattr(service_pb2, f"{name}Response")())

        return answer

    async def _infer(self, data: bytes, response: Any) -> None:
        request = _parse(service_pb2.ModelInferRequest, data)
        response.id = request.id
        served = self._models.program(request.model_name, request.model_version)
        with served.meter.request():
            self._traffic.hold(len(data))
            try:
                wanted = {each.name: _parameters(each.parameters) for each in request.outputs}
                results = await served.infer(_read_inputs(request), wanted, _parameters(request.parameters))
            finally:
                self._traffic.release(len(data))
            response.model_name, response.model_version = served.name, served.version
            for name, array in results.items():
                response.outputs.add(name=name, datatype=tensors.datatype_of(array.dtype), shape=array.shape)
                response.raw_output_contents.append(bytes(tensors.to_bytes(array)))

    async def _infer_once(self, data: bytes) -> Any:
        response = service_pb2.ModelInferResponse()
        await self._infer(data, response)
        return response

    async def _infer_in_stream(self, data: bytes) -> Any:
        """A failure is one more response, and the stream goes on."""
        response = service_pb2.ModelStreamInferResponse()
        try:
            await self._infer(data, response.infer_response)
        except Exception as error:
            response.error_message = str(report(error))
        response.infer_response.parameters["triton_final_response"].bool_param = True
        return response.SerializeToString()

    async def _infer_stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        """The requests run side by side, so that they can be batched, and are answered in their order."""
        try:
            self._check_key(context)
        except Error as error:
            await self._abort(context, error)
        answers: asyncio.Queue[asyncio.Task[Any] | None] = asyncio.Queue()
        room = asyncio.Semaphore(_MOST_IN_STREAM)

        async def read() -> None:
            async for data in requests:
                answers.put_nowait(asyncio.create_task(self._infer_in_stream(data)))
                await room.acquire()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: answers.put_nowait(None))
        self._readers.add(reader)
        try:
            while answer := await answers.get():
                await context.write(await answer)
                room.release()
        finally:
            self._readers.discard(reader)
            reader.cancel()
            while not answers.empty():
                if answer := answers.get_nowait():
                    answer.cancel()
        if reader.cancelled():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        elif failure := reader.exception():
            raise failure
