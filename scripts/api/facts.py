"""An API as a set of one-line facts, worded so that an addition leaves each of them true."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

REQUIRES = " requires only:"


def requires(subject: str, names: Iterable[str]) -> str:
    """The fact that a caller or implementer need give nothing else. Fewer names keep it true."""
    return " ".join([subject + REQUIRES, *sorted(names)])


class Api(ABC):
    @abstractmethod
    def facts(self, released: list[str]) -> set[str]:
        """What is true now, in the words of `released` where there is a choice."""

    def renewed(self, released: list[str]) -> set[str]:
        """The next snapshot."""
        return self.facts(released)

    def broken(self, released: list[str]) -> list[str]:
        """The released facts that are no longer true."""
        facts = self.facts(released)
        required = dict(fact.split(REQUIRES) for fact in facts if REQUIRES in fact)

        def holds(fact: str) -> bool:
            subject, found, allowed = fact.partition(REQUIRES)
            if found and subject in required:
                return set(required[subject].split()) <= set(allowed.split())
            return fact in facts

        return [fact for fact in released if not holds(fact)]
