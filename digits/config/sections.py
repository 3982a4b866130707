"""Base classes of the config's sections."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Annotated, Any, ClassVar, Union

import pydantic
from pydantic import BaseModel, ConfigDict, Discriminator, Field, GetPydanticSchema, Tag

# Keys that have no effect, the key whose value causes that, and a suffix for the error message.
UnusedKeyRules = Iterable[tuple[Iterable[str], str, str]]


def key(default: Any, description: str, **constraints: Any) -> Any:
    return Field(default, description=description, **constraints)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    def find_unused_keys(self) -> UnusedKeyRules:
        return ()


class TaggedSection(Section):
    """Base of a tagged union: `name` selects the subclass that declares the applicable keys.

    Another variant's key reads as its default. A non-default value is kept in `model_extra`,
    because the variant of an `init_from` model is unknown until its checkpoint is read.
    """

    model_config = ConfigDict(extra="allow")
    variants: ClassVar[dict[str, type[Section]]]

    def __init_subclass__(cls, kinds: Iterable[str] = ()) -> None:
        cls.variants |= dict.fromkeys(kinds, cls)

    def __getattr__(self, name: str) -> Any:
        if field := self.merge_variants().model_fields.get(name):
            return (self.model_extra or {}).get(name, field.get_default())
        return object.__getattribute__(self, name)

    @classmethod
    @cache
    def merge_variants(cls) -> type[Section]:
        """Return a section with the keys of all variants."""
        sections = [cls, *cls.variants.values(), cls]  # `cls` sets the order and the defaults.
        fields: Any = {n: (f.annotation, f) for s in sections for n, f in s.model_fields.items()}
        return pydantic.create_model(cls.__name__, __base__=Section, **fields)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _parse_other_variant_keys(cls, tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        other = {name: value for name, value in tree.items() if name not in cls.model_fields}
        extra = cls.merge_variants().model_validate(other).model_dump(exclude_defaults=True)
        return {name: value for name, value in tree.items() if name not in other} | extra

    @classmethod
    def create_union(cls, get_kind: Callable[[Any], str]) -> Any:
        """Return an annotation that validates a `cls` field as the variant `get_kind(name)`."""

        def get_tag(value: Any) -> str:  # The brackets distinguish it from a key in error paths.
            values = dict(value) if isinstance(value, dict | cls) else {}
            return f"<{get_kind(values.get('name', cls.model_fields['name'].default))}>"

        choices = [Annotated[variant, Tag(f"<{kind}>")] for kind, variant in cls.variants.items()]
        union = Annotated[Union[*choices], Discriminator(get_tag)]  # type: ignore[valid-type]
        return GetPydanticSchema(lambda _, handler: handler.generate_schema(union))
