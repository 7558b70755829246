"""Limits on what a team may spend in a month, and on what a batch may spend in all."""

from typing import NamedTuple


class Account(NamedTuple):
    """A team's batch or, if `batch` is blank, the team's present month."""

    team: str = ""
    batch: str = ""

    def describe(self, dollars: float) -> str:
        amount = f"${dollars:,.9f}".rstrip("0").rstrip(".")
        if self.batch:
            return f"the budget of batch {self.batch} ({amount})"
        return f"the MonthlyBudget of team {self.team} ({amount})"


class Budget(NamedTuple):
    dollars: float
    spent: float
    active: bool = True  # False for a batch whose containers have all ended

    @property
    def used(self) -> float:
        return self.spent / self.dollars
