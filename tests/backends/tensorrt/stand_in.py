"""A TensorRT that does no work, but has only the names and signatures of some real bindings."""

import re

_PROPERTIES = {"device_memory_size_v2": 4096, "num_errors": 1, "num_layers": 2, "num_inputs": 2}
# Its network is FP16 matrix products, so that the calls that widen their sums are made too.
_PROPERTIES |= {
    "type": "LayerType.MATRIX_MULTIPLY",
    "dtype": "DataType.HALF",
    "name": "x",
    "is_network_output": False,
    "num_outputs": 1,
}
_CALLBACKS = {"ILogger": {"log"}, "IProgressMonitor": {"phase_start", "step_complete", "phase_finish"}}


class StandIn:
    """`failing` maps a method to the error that it logs, after which it fails as the real one does."""

    def __init__(self, description):
        self.__version__, self.classes = description["version"], description["classes"]
        self.calls, self.failing, self.logger = [], {}, None
        self.properties = _PROPERTIES | {"num_optimization_profiles": 2}

    def __getattr__(self, name):
        members = self.classes[name]
        if name not in _CALLBACKS:
            return Thing(self, name, members)
        assert _CALLBACKS[name] <= members.keys()
        nested = {key: Thing(self, key, value) for key, value in members.items() if isinstance(value, dict)}
        return type(name, (), nested)

    def arguments(self, method):
        return [arguments for name, arguments in self.calls if name == method]

    def call(self, name, signatures, arguments):
        fitting = [line for line in signatures if _accepts(line, arguments)]
        assert fitting, f"{name}{arguments} fits none of {signatures}"
        self.calls.append((name, arguments))
        result = _class_name(fitting[0].rpartition("-> ")[2])
        if name in self.failing:
            self.logger.log(self.logger.Severity.ERROR, self.failing[name])
            return {"bool": False, "int": -1}.get(result)
        plain = {"bool": True, "int": 0, "None": None, "IHostMemory": f"made by {name}".encode()}
        plain["IParserError"] = self.failing.get("parse_from_file")  # only ever turned into text
        return plain[result] if result in plain else Thing(self, result, self.classes[result])


class Thing:
    """A class or an instance."""

    def __init__(self, module, kind, members):
        vars(self).update(module=module, kind=kind, members=members)

    def __call__(self, *arguments):
        if self.kind in ("Builder", "Runtime"):
            self.module.logger = arguments[0]
        self.module.call(self.kind, self.members["__init__"], arguments)
        if self.kind in self.module.failing:
            raise TypeError("pybind11::init(): factory function returned nullptr")
        return self

    def __getattr__(self, name):
        if name not in self.members and self.kind.endswith("Layer") and self.kind != "ILayer":
            return getattr(
                Thing(self.module, "ILayer", self.module.classes["ILayer"]), name
            )  # its base class
        if name not in self.members:
            raise AttributeError(f"{self.kind} has no {name}")
        member = self.members[name]
        if isinstance(member, list):
            return lambda *arguments: self.module.call(name, member, arguments)
        return Constant(f"{self.kind}.{name}") if member == "constant" else self.module.properties[name]

    def __setattr__(self, name, value):
        assert self.members.get(name) == "writable", f"{self.kind}.{name} cannot be set"
        self.module.calls.append((name, (value,)))


class Constant(str):
    def __int__(self):
        return 1


def _class_name(annotation):
    return re.split(r"\.|::", annotation.strip())[-1]


def _accepts(signature, arguments):
    parameters = re.split(r", (?=\w+: )", signature[signature.index("(") + 1 : signature.rindex(") ->")])[1:]
    required = [parameter for parameter in parameters if " = " not in parameter]
    annotations = [parameter.split(": ", 1)[1].split(" = ")[0] for parameter in parameters]
    return len(required) <= len(arguments) <= len(parameters) and all(map(_is_a, arguments, annotations))


def _is_a(value, annotation):
    wanted = _class_name(annotation).lower()
    if isinstance(value, Thing):
        return value.kind.lower() == wanted
    if isinstance(value, Constant):
        return value.split(".")[0].lower() == wanted
    kinds = {bool: {"bool"}, int: {"int", "supportsint", "supportsindex"}, tuple: {"dims"}, bytes: {"buffer"}}
    return wanted in kinds.get(type(value), {kind.__name__.lower() for kind in type(value).__mro__})
