"""`dshost.Trainer`: Lightning's own class, whose runs go through dshost."""

import copy
import functools
import inspect
import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dshost.trainer import guest, launching
from dshost.trainer.flavour import Flavour, flavour_of
from dshost.trainer.strategies import Parallelism, translate_strategy

if TYPE_CHECKING:
    from lightning.pytorch import Trainer as Base
else:
    Base = object


class OnDshost(Base):
    """Takes Lightning's arguments, and two more.

    Args:
        run_dir: Where dshost keeps the run. A `fit` with the same one resumes it.
        options: Words for dshost's command line, such as ["--plugin", "mlflow"].
    """

    flavour: Flavour
    parallelism: Parallelism

    def __init__(
        self,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        options: Sequence[str] = (),
        **arguments: Any,
    ) -> None:
        if isinstance(options, str):
            raise TypeError(f"`options` must be a list of words, such as {options.split()}")
        self.run_dir = run_dir
        self.options = [str(word) for word in options]
        # Lightning adds its default callbacks to the list that it is given.
        callbacks = arguments.get("callbacks") or []
        callbacks = list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]
        self._arguments: dict[str, Any] = arguments | {"callbacks": callbacks}
        self._become(flavour_of(*arguments.values()) or self.flavour)

    def _become(self, flavour: Flavour) -> None:
        if flavour != self.flavour:
            self.__class__ = _in_flavour(type(self), flavour)
        own = self._arguments["callbacks"]
        self.parallelism, strategy = translate_strategy(self._arguments, flavour)
        replaced: dict[str, Any] = {"callbacks": list(own), "strategy": strategy}
        with launching.mpi_left_alone(flavour):
            super().__init__(**self._arguments | replaced)
        launching.take_over(self, flavour)
        # dshost's own progress bar costs a step far less than Lightning's.
        bar = self.progress_bar_callback
        self.shows_progress = bar is not None and not any(bar is each for each in own)
        if self.shows_progress:
            self.callbacks.remove(bar)  # type: ignore[attr-defined]
        self._as_made = _adjustable(self)

    def _meet(self, model: Any) -> None:
        """Only the module tells for certain which of Lightning's packages a script uses."""
        flavour = flavour_of(getattr(model, "_orig_mod", model))
        if flavour is None or flavour == self.flavour:
            return
        # What the script has set since it made the Trainer is carried over.
        before, now = self._as_made, _adjustable(self)
        self._become(flavour)
        for (path, name), value in now.items():
            if name == "callbacks":
                gone = {type(each).__name__ for each in before[path, name] if each not in value}
                kept = [each for each in self.callbacks if type(each).__name__ not in gone]  # type: ignore[attr-defined]
                value = kept + [each for each in value if each not in before[path, name]]
            elif (path, name) in before and value == before[path, name]:
                continue
            vars(_part(self, path))[name] = value

    def fit(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        self._meet(model)
        super().fit(model, *arguments, **keywords)

    def validate(self, model: Any = None, *arguments: Any, **keywords: Any) -> Any:
        self._meet(model)
        return super().validate(model, *arguments, **keywords)

    def test(self, model: Any = None, *arguments: Any, **keywords: Any) -> Any:
        self._meet(model)
        return super().test(model, *arguments, **keywords)

    def predict(self, model: Any = None, *arguments: Any, **keywords: Any) -> Any:
        self._meet(model)
        return super().predict(model, *arguments, **keywords)

    def _run(self, model: Any, ckpt_path: Any = None, **loading: Any) -> Any:  # type: ignore[override]
        # Lightning's Tuner tries a few steps in a loop of its own, and then puts everything back.
        if any(getattr(each, "_early_exit", False) for each in self.callbacks):  # type: ignore[attr-defined]
            return super()._run(model, ckpt_path, **loading)
        return guest.run(self, model, ckpt_path, loading)

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_trainer, (self.flavour,), vars(self)


def _part(trainer: Any, path: str) -> Any:
    return operator.attrgetter(path)(trainer) if path else trainer


def _adjustable(trainer: Any) -> dict[tuple[str, str], Any]:
    """The plain values and the lists that a script might set on a Trainer or its loops."""
    return {
        (path, name): copy.copy(value)
        for path in ("", "fit_loop", "fit_loop.epoch_loop")
        for name, value in vars(_part(trainer, path)).items()
        if isinstance(value, int | float | str | None) or name in ("callbacks", "_loggers")
    }


def _empty_trainer(flavour: Flavour) -> Any:
    return object.__new__(trainer_class(flavour))


@functools.cache
def trainer_class(flavour: Flavour) -> Any:
    theirs = flavour.get("Trainer")

    def __init__(self: OnDshost, **arguments: Any) -> None:
        OnDshost.__init__(self, **arguments)

    # LightningCLI makes its options from the signature.
    signature = inspect.signature(theirs.__init__)
    added = list(inspect.signature(OnDshost.__init__).parameters.values())[1:-1]
    parameters = [*signature.parameters.values(), *added]
    vars(__init__)["__signature__"] = signature.replace(parameters=parameters)
    __init__.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
    __init__.__doc__ = theirs.__init__.__doc__
    members = {"flavour": flavour, "__init__": __init__, "__doc__": OnDshost.__doc__}
    return type("Trainer", (OnDshost, theirs), members | {"__module__": "dshost"})


def _in_flavour(definition: Any, flavour: Flavour) -> Any:
    """The same class on the other package. It may be the user's own subclass."""
    if "flavour" in vars(definition):
        return trainer_class(flavour)
    if not issubclass(definition, OnDshost):
        return definition
    # In place, since its methods find their base through the class that they were written in.
    definition.__bases__ = tuple(_in_flavour(base, flavour) for base in definition.__bases__)
    return definition
