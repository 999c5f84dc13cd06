"""The address of Optuna's database, whose password must reach no file and no message."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

VARIABLE = "DSHOST_TUNE_STORAGE"
IN_AUTHORITY = re.compile(r"(://[^:/]*:)(.*)(?=@)", re.DOTALL)
SECRET_WORDS = "pass|pwd|secret|token|odbc_connect"  # the last holds a whole connection string
IN_QUERY = re.compile(rf"([?&;][^=&;]*(?:{SECRET_WORDS})[^=&;]*=)([^&]*)", re.IGNORECASE)


@dataclass(frozen=True)
class StorageUrl:
    text: str = field(repr=False)

    def __str__(self) -> str:
        return IN_AUTHORITY.sub(r"\1***", IN_QUERY.sub(r"\1***", self.text))

    @property
    def passwords(self) -> list[str]:
        matches = [*IN_AUTHORITY.finditer(self.text), *IN_QUERY.finditer(self.text)]
        return [match[2] for match in matches if match[2]]

    @property
    def is_ambiguous(self) -> bool:
        """SQLAlchemy would take what follows a password's @ for the host, and print it."""
        match = IN_AUTHORITY.search(self.text)
        return "://" not in self.text or (match is not None and "@" in match[2])

    def hide_in(self, message: str) -> str:
        for password in self.passwords:
            message = message.replace(password, "***").replace(unquote(password), "***")
        return message
