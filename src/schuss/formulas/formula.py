"""The base class of losses, optimizers and schedules: a registered name, numeric parameters and a saved form."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

from schuss.errors import OptionError, format_suggestion

if TYPE_CHECKING:  # the command's help imports this module, and must not wait for NumPy
    from numpy.typing import NDArray

type Array = NDArray[Any]


def _is_built_in_class(formula_type: type) -> bool:
    return formula_type.__module__.startswith("schuss.")


class Formula:
    """A small class of scalar functions. In compiled code ``self`` holds only its numeric attributes."""

    name: ClassVar[str]
    registry: ClassVar[dict[str, Any]]
    """The built-in classes of a family, by name. Each family's base class declares its own."""
    synonyms: ClassVar[tuple[str, ...]] = ()
    """Its names in other libraries. They are not accepted, but the error for one of them suggests `name`."""

    __hash__: ClassVar[Callable[..., int]]  # without this, mypy considers the classes themselves unhashable

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__
        elif cls.is_built_in():
            cls.registry[cls.name] = cls

    @classmethod
    def is_built_in(cls) -> bool:
        """Return whether schuss defines the class, rather than the user."""
        return _is_built_in_class(cls)

    @classmethod
    def get_registered_class(cls, name: object, option: str) -> type[Self]:
        """Return the built-in class called ``name``, or raise an `OptionError` that names ``option``."""
        if isinstance(name, str) and name in cls.registry:
            formula_type: type[Self] = cls.registry[name]
            return formula_type
        matches = (key for key, candidate in cls.registry.items() if str(name).lower() in candidate.synonyms)
        raise OptionError(f"Unknown {option} {name!r}. {format_suggestion(next(matches, name), cls.registry)}")

    @classmethod
    def parse(cls, text: str, option: str) -> Self:
        """Parse a formula written like ``inverse:0.1,gamma=0.01``. Colons and commas are interchangeable."""
        name, *arguments = (token.strip() for token in text.replace(",", ":").split(":"))
        formula_type: Any = cls.get_registered_class(name.lower(), option)
        try:
            assignments = [argument.rpartition("=") for argument in arguments]
            positional = [float(value) for key, _, value in assignments if not key]
            keywords = {key.strip(): float(value) for key, _, value in assignments if key}
            formula: Self = formula_type(*positional, **keywords)
        except OptionError:
            raise
        except (TypeError, ValueError):
            raise OptionError(
                f"Cannot read the {option} {text!r}. Write it as {formula_type.format_usage('NUMBER')}."
            ) from None
        return formula

    @classmethod
    def format_usage(cls, placeholder: str) -> str:
        """Return the text that `parse` reads for this dataclass, with ``placeholder`` for each optional value."""
        arguments = [
            field.name.upper() if field.default is dataclasses.MISSING else f"{field.name}={placeholder}"
            for field in dataclasses.fields(cls)  # type: ignore[arg-type]
        ]
        return f"{cls.name}:{','.join(arguments)}" if arguments else cls.name

    def get_parameters(self) -> dict[str, float]:
        """Return the public numeric attributes of the instance, and of a user's classes in its hierarchy."""
        attributes = vars(self)
        if not self.is_built_in():
            attributes = {}
            for base in reversed(type(self).__mro__[:-1]):
                if not _is_built_in_class(base):
                    attributes |= vars(base)
            attributes |= vars(self)
        return {
            name: float(value)
            for name, value in attributes.items()
            # `float` comes first because the check against an abstract base class is slow.
            if not name.startswith("_") and isinstance(value, (float, numbers.Real))
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the saved form. For a user's class it holds only the name."""
        return {"name": self.name, "settings": self.get_parameters() if self.is_built_in() else None}

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self | None:
        """Rebuild a formula from the result of `to_dict`, or return None for a user's class."""
        if record["settings"] is None:
            return None
        return cls.get_registered_class(record["name"], "name")(**record["settings"])
