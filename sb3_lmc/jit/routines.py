"""Routines: compiled functions on raw pointers, each compiled when a run first reaches it.

numba compiles a kernel together with all that it might call, and optimises a callee again in each caller. Its arrays
are seven values each, and every index or slice of one is dozens of instructions to compile. A routine avoids both:

- Its annotations fix its types, so it is compiled once. Where they say `Floats` and the like, it gets the address of a
  contiguous array's first entry. `p[i]` is an entry, and `p + i` the address of that entry. An empty array, or None,
  becomes a pointer that is false. Nothing checks an index, and a negative one doesn't count from the end.
- It is called through an address, which the first call looks up by compiling the routine or reading it from the cache.
  So an option that a run doesn't use costs it nothing, and a routine is the same machine code for every caller.
"""

import functools
import importlib
import operator
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, TypeAlias, cast

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

from sb3_lmc.jit.kernels import JIT_IS_OFF, Function, kernel, source_digest

Floats: TypeAlias = Annotated[Any, np.float32]
Doubles: TypeAlias = Annotated[Any, np.float64]
# float32, unless compiled code calls the routine with float64 in its first argument. So is a result of `np.floating`.
Reals: TypeAlias = Annotated[Any, np.floating]
Integers: TypeAlias = Annotated[Any, np.int64]
Int32s: TypeAlias = Annotated[Any, np.int32]
Flags: TypeAlias = Annotated[Any, np.bool_]


class _Pointer(types.CPointer):
    """A type of our own, so that what is defined for it here changes nothing for other users of numba."""


extending.register_model(_Pointer)(extending.models.PointerModel)


@extending.unbox(_Pointer)
def _unbox(kind: Any, given: Any, c: Any) -> Any:
    builder, word = c.builder, cgutils.intp_t
    # numba's description of an array: two references, its size, its item size, its data, and its shape and strides.
    fields = cgutils.alloca_once(builder, word, size=5 + 2 * 64)
    describe = ir.FunctionType(ir.IntType(32), [c.pyapi.pyobj, fields.type])
    failed = builder.call(
        cgutils.get_or_insert_function(builder.module, describe, "numba_adapt_ndarray"), [given, fields]
    )
    size, item_size, data = (builder.load(builder.gep(fields, [word(place)])) for place in (2, 3, 4))
    is_array = cgutils.is_null(builder, failed)
    fits = builder.icmp_signed("==", item_size, word(np.dtype(kind.dtype.name).itemsize))
    is_none = builder.icmp_unsigned("==", given, c.pyapi.borrow_none())
    is_wrong = builder.not_(builder.select(is_array, fits, is_none))
    with cgutils.if_unlikely(builder, is_wrong):
        c.pyapi.err_set_string("PyExc_TypeError", f"A routine was given something other than an array of {kind.dtype}.")
    address = builder.select(is_array, builder.select(cgutils.is_null(builder, size), word(0), data), word(0))
    return extending.NativeValue(builder.inttoptr(address, c.context.get_value_type(kind)), is_error=is_wrong)


@extending.lower_cast(types.Array, _Pointer)
def _as_pointer(context: Any, builder: Any, given: Any, wanted: Any, array: Any) -> Any:
    return context.make_array(given)(context, builder, array).data


def _tail(typing: Any, values: Any, start: Any) -> Any:
    """`values[start:]` as a pointer, for an array or a pointer. Unlike `+` it works with numba turned off."""
    return _Pointer(values.dtype)(_Pointer(values.dtype), types.intp), _offset


def _real_of(typing: Any, values: Any) -> Any:
    """The scalar type that a pointer leads to."""
    return types.NumberClass(values.dtype)(values), lambda context, *_: context.get_dummy_value()


tail: Any = (lambda values, start: values[start:]) if JIT_IS_OFF else extending.intrinsic(_tail)
real_of: Any = (lambda values: values.dtype.type) if JIT_IS_OFF else extending.intrinsic(_real_of)


@extending.type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda left, right: left if isinstance(left, _Pointer) and isinstance(right, types.Integer) else None


@extending.lower_builtin(operator.add, _Pointer, types.Integer)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.intp)])


# numba's own pointers can't read or write booleans.
@extending.lower_builtin(operator.getitem, _Pointer, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.unpack_value(builder, signature.args[0].dtype, _offset(context, builder, signature, values))


@extending.lower_builtin(operator.setitem, _Pointer, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    context.pack_value(builder, signature.args[0].dtype, values[2], _offset(context, builder, signature, values))
    return context.get_dummy_value()


@extending.type_callable(bool)
def _type_truth(context: Any) -> Any:
    return lambda value: types.boolean if isinstance(value, _Pointer) else None


@extending.lower_builtin(bool, _Pointer)
def _truth(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


@functools.cache
def _numba_type(annotation: Any, real: Any) -> Any:
    if typing.get_origin(annotation) is Annotated:
        return _Pointer(_numba_type(annotation.__metadata__[0], real))
    if typing.get_origin(annotation) is tuple:
        return types.BaseTuple.from_types([_numba_type(part, real) for part in typing.get_args(annotation)])
    if hasattr(annotation, "_fields"):
        fields = [_numba_type(field, real) for field in annotation.__annotations__.values()]
        return types.BaseTuple.from_types(fields, annotation)
    if annotation is np.floating:
        return real
    return types.none if annotation is None else numba.from_dtype(np.dtype(annotation))


@functools.cache
def _signature(function: Any, real: Any = types.float32) -> Any:
    *arguments, result = (_numba_type(annotation, real) for annotation in function.__annotations__.values())
    return result(*arguments)


@functools.cache
def _compiled(declared: Any, signature: Any, for_python: bool) -> Any:
    """A routine's machine code. Only Python needs the part that unpacks objects, which is slow to compile."""
    source = declared.__wrapped__
    function = FunctionType(source.__code__, source.__globals__)
    function.__qualname__ += "_for_python" * for_python
    dispatcher: Any = kernel(_nrt=False, no_cpython_wrapper=not for_python, **declared.options)(function)
    dispatcher.compile(signature)
    return dispatcher.overloads[signature.args]


def _address(module: str, name: str, arguments: tuple, result: Any) -> int:
    compiled = _compiled(getattr(importlib.import_module(module), name), result(*arguments), False)
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _looked_up(context: Any, builder: Any, function: Any, signature: Any) -> Any:
    """Emit what gives a routine's address. An error in compiling it is raised by the caller."""
    module, name = builder.module, f"sb3_lmc.address.{function.__module__}.{function.__name__}.{signature.args[0]}"
    if name not in module.globals:
        known = cgutils.add_global_variable(module, cgutils.voidptr_t, name)
        known.linkage, known.initializer = "internal", cgutils.voidptr_t(None)
        finder = ir.Function(module, ir.FunctionType(ir.VoidType(), []), name + ".find")
        finder.linkage = "internal"
        finder.attributes.add("noinline")
        own = ir.IRBuilder(finder.append_basic_block())
        python = context.get_python_api(own)
        lock = python.gil_ensure()
        find = python.unserialize(
            python.serialize_object(
                functools.partial(
                    _address, function.__module__, function.__name__, signature.args, signature.return_type
                )
            )
        )
        with own.if_then(cgutils.is_not_null(own, find)):
            found = python.call_function_objargs(find, [])
            python.decref(find)
            with own.if_then(cgutils.is_not_null(own, found)):
                own.store(python.long_as_voidptr(found), known)
                python.decref(found)
        python.gil_release(lock)
        own.ret_void()
    known = module.globals[name]
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(known))):
        builder.call(module.globals[name + ".find"], [])
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(known))):
            context.call_conv.return_exc(builder)
    return builder.load(known)


def routine(**options: Any) -> Callable[[Function], Function]:
    """Make a module's function a routine, which Python, kernels and other routines call with positional arguments.

    It can't allocate. With numba turned off it runs as plain Python on arrays, if it has no `+` on pointers.

    :param options: For `numba.njit`.
    """

    def decorate(function: Function) -> Function:
        if JIT_IS_OFF:
            return kernel()(function)
        source_digest(Path(function.__code__.co_filename))  # now, while the file is the one that was imported
        entry = None

        @functools.wraps(function)
        def declared(*arguments: Any) -> Any:
            nonlocal entry
            if entry is None:
                entry = _compiled(declared, _signature(function), True).entry_point
            return entry(*arguments)

        def generic(self: Any, given: Any, named: Any) -> Any:
            if named or len(given) != len(_signature(function).args):
                return None
            first = getattr(given[0], "types", given)[0]  # of a tuple, its first part
            return (
                _signature(function, types.float64)
                if getattr(first, "dtype", None) == types.float64
                else _signature(function)
            )

        def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            convention, result = context.call_conv, signature.return_type
            kind = convention.get_function_type(result, signature.args)
            callee = builder.bitcast(_looked_up(context, builder, function, signature), kind.as_pointer())
            callee.args = [ir.Constant(argument, None) for argument in kind.args]  # numba reads their types
            status, value = convention.call_function(builder, callee, result, signature.args, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        vars(declared)["options"] = options
        typer = type(function.__name__, (templates.AbstractTemplate,), {"key": declared, "generic": generic})
        templates.infer_global(declared, types.Function(typer))
        extending.lower_builtin(declared, types.VarArg(types.Any))(call)
        return cast(Function, declared)

    return decorate
