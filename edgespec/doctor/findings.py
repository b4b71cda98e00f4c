from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    what: str
    fix: str

    @staticmethod
    def of(error: Exception) -> "Problem":
        """Our errors are a cause, a semicolon and a remedy."""
        cause, _, remedy = str(error).rpartition("; ")
        return Problem(f"{cause}.", remedy.rstrip("."))


@dataclass(frozen=True)
class BackendState:
    #: None if only the machine itself could tell.
    works: bool | None
    detail: str
    fix: str | None = None
