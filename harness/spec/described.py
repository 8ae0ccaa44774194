"""The spec's keys with their meanings, as a JSON Schema for editors."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from harness.spec.fields import COUNT, MAX_MESHES, counted, listed
from harness.spec.knobs import KNOBS
from harness.spec.mesh_lists import LISTED_KEYS, PRICE
from harness.spec.schema import Spec


class Description(NamedTuple):
    example: str  # in TOML, if there is one
    meaning: str


@cache
def _descriptions() -> dict[str, Any]:
    tables = tomli.loads(Path(__file__).with_name("descriptions.toml").read_text(encoding="utf-8"))
    knobs = {name: [k.metadata["example"], k.metadata["meaning"]] for name, k in KNOBS.items()}
    return tables | {"PlanSpec": knobs | tables["PlanSpec"]}


def described(table: type[BaseModel]) -> dict[str, Description]:
    """The example and meaning of each key of a table, from `descriptions.toml` and the knobs."""
    return {
        key: Description("", entry) if isinstance(entry, str) else Description(*entry)
        for key, entry in _descriptions().get(table.__name__, {}).items()
        if key in table.model_fields
    }


def json_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema(schema_generator=_ForToml)
    mesh = schema["properties"]["mesh"]
    several = {"type": "array", "items": {"$ref": mesh.pop("$ref")}, "minItems": 1}
    mesh["anyOf"] = [several["items"], several | {"maxItems": MAX_MESHES}]
    keys = schema["$defs"]["MeshSpec"]["properties"]
    for key in (*LISTED_KEYS, PRICE):
        one = keys[key]
        keys[key] = {name: one.pop(name) for name in ("description", "default") if name in one}
        many = {"type": "array", "items": one, "minItems": 1}
        by_device = {"type": "object", "additionalProperties": one}
        keys[key]["anyOf"] = [one, by_device if key == PRICE else many]
    about = {"title": "harness spec", "description": "A model, its training and its cluster."}
    return {"$schema": _ForToml.schema_dialect} | schema | about


class _ForToml(GenerateJsonSchema):
    """A JSON Schema generator for TOML. It gives only the usual spelling of each name."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # TOML has no null

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        default = schema.get("default")
        if default in (None, [], {}) or isinstance(default, BaseModel):
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        inner, function = super().function_before_schema(schema), schema["function"]["function"]
        if function is listed:
            return {"anyOf": [inner["items"], inner]}
        if function is counted:
            return {"anyOf": [inner, {"type": "string", "pattern": f"^{COUNT}$"}]}
        return inner

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        for key, description in described(schema["cls"]).items():
            generated["properties"][key]["description"] = description.meaning
        return generated
