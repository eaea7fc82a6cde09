"""Turn typed values into JSON's, and check untrusted JSON against a type while turning it back.

A type is a NamedTuple, a tuple, list or dict of such, `X | None`, `str`, `bool` or `int`. An `int`
is from 0 to 2**63 - 1, unless it is written `Annotated[int, range(...)]`. A NamedTuple is a JSON
object, of which unknown fields are ignored and those with a default may be absent.
"""

from collections.abc import Callable, Mapping
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

_NUMBERS = range(2**63)

_Value = TypeVar("_Value")
_Convert = Callable[[Any], Any]


class Malformed(ValueError):
    """A value is missing, or does not fit its type."""

    field = ""
    """The innermost field that has the fault."""

    def __str__(self) -> str:
        return f"its {self.field or 'content'} is missing, out of range or of the wrong type"


def to_json(value: Any) -> Any:
    """The value as `json.dumps` takes it. A dict with keys that are no strings becomes pairs."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_json(each) for key, each in value.items()}
    if isinstance(value, dict):
        return [to_json(pair) for pair in value.items()]
    if isinstance(value, tuple | list):
        return [to_json(each) for each in value]
    return value


class Decoder:
    def __init__(
        self,
        required: Mapping[type, tuple[str, ...]] | None = None,
        converters: Mapping[type, _Convert] | None = None,
    ) -> None:
        """`required` has, by NamedTuple, the fields that must be there despite their defaults.

        `converters` has a function for each type that is to be decoded in some other way.
        """
        self._required = required or {}
        self._converters = dict(converters or {})

    def decode(self, kind: type[_Value], value: object) -> _Value:
        """Convert what `json.loads` gave to `kind`, or raise `Malformed`."""
        converted: _Value = self._converter(kind)(value)
        return converted

    def _converter(self, kind: Any) -> _Convert:
        if kind not in self._converters:
            self._converters[kind] = self._new_converter(kind)
        return self._converters[kind]

    def _new_converter(self, kind: Any) -> _Convert:
        origin, arguments = get_origin(kind), get_args(kind)
        if kind is int:
            return _number(_NUMBERS)
        if origin is Annotated:
            return _number(arguments[1])
        if kind in (str, bool):
            return lambda value: _exactly(kind, value)
        if origin in (UnionType, Union):
            convert = self._converter(arguments[0])
            return lambda value: None if value is None else convert(value)
        if origin is list or (origin is tuple and arguments[-1] is ...):
            item = self._converter(arguments[0])
            return lambda value: origin(map(item, _exactly(list, value)))
        if origin is tuple:
            return _fixed_tuple([self._converter(each) for each in arguments])
        if origin is dict:
            key, item = map(self._converter, arguments)
            if arguments[0] is str:
                return lambda value: {k: item(v) for k, v in _exactly(dict, value).items()}
            pair = _fixed_tuple([key, item])
            return lambda value: {} if value == {} else dict(map(pair, _exactly(list, value)))
        return self._named_tuple(kind)

    def _named_tuple(self, kind: Any) -> _Convert:
        converters = {name: self._converter(each) for name, each in kind.__annotations__.items()}
        optional = kind._field_defaults.keys() - set(self._required.get(kind, ()))

        def convert(value: Any) -> Any:
            given, fields = _exactly(dict, value), {}
            for name, convert_field in converters.items():
                try:
                    if name in given:
                        fields[name] = convert_field(given[name])
                    elif name not in optional:
                        raise Malformed
                except Malformed as error:
                    error.field = error.field or name
                    raise
            return kind(**fields)

        return convert


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise Malformed
    return value


def _number(allowed: range) -> _Convert:
    def convert(value: Any) -> Any:
        if type(value) is not int or value not in allowed:
            raise Malformed
        return value

    return convert


def _fixed_tuple(items: list[_Convert]) -> _Convert:
    def convert(value: Any) -> Any:
        if len(_exactly(list, value)) != len(items):
            raise Malformed
        return tuple(item(each) for item, each in zip(items, value, strict=True))

    return convert
