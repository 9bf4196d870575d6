"""What each executor's library does on a GPU, done on the simulator. The arithmetic is real, on the CPU."""

import inspect
import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

from rvit_deploy.backends import Plans, choice, open_session
from rvit_deploy.backends.cuda import onnx_executor
from rvit_deploy.backends.cuda.stage import row_bytes
from rvit_deploy.backends.tensorrt import executor as tensorrt_executor
from rvit_deploy.backends.tensorrt.bindings import TensorRt
from rvit_deploy.bundle import Bundle, input_ports, output_ports


@cache
def _cpu_session(path, role, precision):
    bundle = Bundle(path)
    return open_session(bundle, bundle.graph(role, precision), 1)


class Handle:
    pass


class Engine:
    """What lies behind one of TensorRT's engines. `before_run(role)` may raise."""

    scratch_bytes, contexts, contexts_when_saved = 512, 0, None

    def __init__(self, device, bundle, role, precision, max_batch_size, before_run, after_run):
        self.max_batch_size, self.handles = max_batch_size, weakref.WeakSet()
        self._device, self._session = device, _cpu_session(bundle.path, role, precision)
        self._before_run, self._after_run = partial(before_run, role), partial(after_run, role)
        own = bundle.graph(role, precision).precision
        self._inputs, self._outputs = (
            ports(bundle.manifest, role, own) for ports in (input_ports, output_ports)
        )

    @property
    def closed(self):
        """TensorRT frees an engine or a context with its last reference."""
        return not self.handles

    def open(self):
        return self._handle(
            device_memory_size_v2=self.scratch_bytes,
            num_optimization_profiles=1,
            create_execution_context=self._context,
            create_runtime_config=self._config,
        )

    def _handle(self, **members):
        handle = Handle()
        vars(handle).update(members)
        self.handles.add(handle)
        return handle

    def _config(self):
        def serialize():
            self.contexts_when_saved = self.contexts

        return SimpleNamespace(
            set_execution_context_allocation_strategy=bool,
            create_runtime_cache=lambda: SimpleNamespace(serialize=serialize),
            set_runtime_cache=bool,
        )

    def _context(self, settings):
        self.contexts, shapes, addresses = self.contexts + 1, {}, {}

        def execute(stream):
            (batch_size,) = {shapes[port.name][0] for port in self._inputs}
            self._enqueue(batch_size, addresses, stream)
            return True

        return self._handle(
            set_device_memory=self._device.view,
            set_input_shape=shapes.setdefault,
            set_tensor_address=addresses.setdefault,
            execute_async_v3=execute,
        )

    def _enqueue(self, batch_size, addresses, stream):
        assert not self.closed
        assert 1 <= batch_size <= self.max_batch_size
        assert set(addresses) == {port.name for port in self._inputs + self._outputs}
        assert not any(address % 256 for address in addresses.values())
        self._before_run()

        def array(port):
            memory = self._device.view(addresses[port.name], batch_size * row_bytes(port))
            return memory.view(port.dtype).reshape(batch_size, *port.shape)

        def run():
            results = self._session.run(None, {port.name: array(port) for port in self._inputs})
            self._after_run(results)
            for port, result in zip(self._outputs, results, strict=True):
                np.copyto(array(port), result, casting="no")

        self._device.enqueue(stream, run)


@contextmanager
def tensorrt_on(device, max_batch_size=64, before_run=bool, after_run=lambda role, results: None):
    """TensorRT-RTX, with every plan ready. A plan's bytes are the arguments of its Engine."""
    engines, module = [], mock.Mock()

    def deserialize(plan):
        engines.append(Engine(device, *plan, max_batch_size, before_run, after_run))
        return engines[-1].open()

    class ReadyPlans(Plans):
        def find(self, role):
            return self.name(role, max_batch_size)

        def path(self, name):
            plan = (self.bundle, name.role, self.precision)
            return SimpleNamespace(read_bytes=lambda: plan, with_name=self.folder.joinpath)

    module.Runtime = lambda log: SimpleNamespace(deserialize_cuda_engine=deserialize)
    library = TensorRt(module, "TensorRT-RTX", "1.7")
    vars(library)["log"] = None
    with (
        mock.patch.multiple(choice, Plans=ReadyPlans, load_tensorrt=lambda: library),
        mock.patch.object(tensorrt_executor, "use_gpu", nullcontext),
    ):
        yield engines


@contextmanager
def onnx_runtime_on(device):
    """The real session and IOBinding on the CPU provider, with each run put on the stream."""
    providers = []

    def start(bundle, graph, threads, provider):
        providers.append(provider)
        session, stream = open_session(bundle, graph, threads), int(provider[1]["user_compute_stream"])
        return SimpleNamespace(
            io_binding=session.io_binding,
            run_with_iobinding=lambda *run: device.enqueue(stream, partial(session.run_with_iobinding, *run)),
        )

    with mock.patch.multiple(onnx_executor, open_session=start, DEVICE_TYPE="cpu"):
        yield providers


@contextmanager
def torch_on(device):
    """A graph records torch's operations and replays them on the same tensors, as a CUDA graph does."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from rvit_deploy.backends.torch import executor as torch_executor

    current, real_graph = threading.local(), torch.cuda.CUDAGraph
    streams, capturing = [], threading.Lock()

    def empty_cache():
        """With expandable segments, it waits for the streams on which freed graphs were captured."""
        device._require(all(stream in device.live for stream in streams), "torch waits for a freed stream")
        streams.clear()
        device.frees += 1

    class Stream:
        def __init__(self, stream_ptr, device=None):
            self.handle = stream_ptr

        def synchronize(self):
            device.synchronize_stream(self.handle)

    class InOrder(TorchDispatchMode):
        """Eager operations run at once, so what is queued on their stream must run before them."""

        caught_up = False

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not self.caught_up:
                self.caught_up = True
                current.stream.synchronize()
            return operation(*args, **kwargs or {})

    @contextmanager
    def on_stream(stream):
        current.stream = stream
        with InOrder():
            yield
        del current.stream

    class Graph(TorchDispatchMode):
        def capture_begin(self, **options):
            inspect.signature(real_graph.capture_begin).bind(self, **options)
            device._require(capturing.acquire(blocking=False), "two captures at once")
            self.operations, self.stream = [], current.stream.handle
            device.made["graph"] += 1
            self.__enter__()

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            run = partial(operation, *args, **kwargs or {})
            self.operations.append((run, result := run()))
            assert isinstance(result, torch.Tensor), f"{operation} reads the device from the host"
            return result

        def capture_end(self):
            self.__exit__(None, None, None)
            capturing.release()

        def __del__(self):
            streams.append(self.stream)

        def replay(self):
            device.enqueue(current.stream.handle, self._run)

        def _run(self):
            with torch.inference_mode(), torch.utils._python_dispatch._disable_current_modes():
                for run, target in self.operations:
                    if (result := run()).data_ptr() != target.data_ptr():
                        target.copy_(result)

    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            ExternalStream=Stream,
            stream=on_stream,
            CUDAGraph=Graph,
            graph_pool_handle=lambda: (0, 1),
            empty_cache=empty_cache,
            current_stream=lambda place: SimpleNamespace(synchronize=lambda: None),
        ),
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.multiple(
            torch_executor,
            torch_device=lambda gpu: torch.device("cpu"),
            borrow_bytes=lambda address, size, place: torch.from_numpy(device.view(address, size)),
        ),
    ):
        yield


@contextmanager
def machine_with(device, name="tensorrt", **options):
    """Makes `open_backend` find the simulator, and the library behind the backend `name`."""
    library = {"tensorrt": tensorrt_on, "cuda": onnx_runtime_on, "torch": torch_on}[name]
    with ExitStack() as patches:
        patches.enter_context(
            mock.patch.multiple(
                choice,
                find_gpu=lambda index: device.gpu,
                open_device=lambda gpu, driver: device,
                check_library=lambda name, gpu: None,
            )
        )
        yield patches.enter_context(library(device, **options))
