"""What training on a table leaves in the model file, besides the net."""

import dataclasses
import json
from collections.abc import Mapping
from typing import ClassVar, Self

from minidx.errors import CheckpointError, ConfigError
from minidx.models.aliases import AnyModel
from minidx.models.model import engine_of
from minidx.serialization.text import parse_as


@dataclasses.dataclass(frozen=True)
class Attachment:
    """It is kept as JSON, under the name `_section`. `_subject` starts an error about it."""

    _section: ClassVar[str]
    _subject: ClassVar[str]

    def attach_to(self, model: AnyModel) -> None:
        engine_of(model).attachments[self._section] = json.dumps(dataclasses.asdict(self))

    @classmethod
    def among(cls, attachments: Mapping[str, str]) -> Self | None:
        if cls._section not in attachments:
            return None
        try:
            return parse_as(cls, attachments[cls._section])
        except ConfigError as error:
            raise cls.damaged(error) from error

    @classmethod
    def damaged(cls, reason: object) -> CheckpointError:
        return CheckpointError(f"{cls._subject} damaged: {reason}")
