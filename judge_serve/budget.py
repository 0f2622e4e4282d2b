"""A spending cap that holds for any number of concurrent API calls."""

from threading import Condition

from judge_core.errors import EngineError


class Budget:
    """Reserves the maximum cost of a call before it is sent, and settles the actual cost after.

    Args:
        max_cost: The cap, in the currency of the endpoint's prices. None disables it.
    """

    def __init__(self, max_cost: float | None) -> None:
        self.max_cost = max_cost
        self.total_cost = 0.0
        self._reservations: list[float] = []
        self._condition = Condition()

    @property
    def remaining(self) -> float:
        """The amount that is neither spent nor reserved."""
        if self.max_cost is None:
            return float("inf")
        return self.max_cost - self.total_cost - sum(self._reservations)

    def reserve(self, amount: float) -> None:
        """Reserve `amount`, blocking while calls in flight may still release enough.

        Raises:
            EngineError: `amount` exceeds what remains and no call is in flight.
        """
        with self._condition:
            while amount > self.remaining:
                if not self._reservations:
                    raise EngineError(
                        f"Stopped at the spending cap (max_cost={self.max_cost:g}): "
                        f"{self.total_cost:.4f} is spent and the next call could cost "
                        f"{amount:.4f}. Run the same command to continue with a new cap."
                    )
                self._condition.wait()
            self._reservations.append(amount)

    def settle(self, reserved_amount: float, actual_cost: float) -> None:
        """Release the reservation of `reserved_amount` and record `actual_cost`."""
        with self._condition:
            self._reservations.remove(reserved_amount)
            self.total_cost += actual_cost
            self._condition.notify_all()
