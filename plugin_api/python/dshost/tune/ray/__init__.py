"""dshost on Ray Tune: `trainable` for a Tuner of your own, and `start_local` for a private Ray."""

try:
    from dshost.tune.ray.cluster import start_local
    from dshost.tune.ray.trainables import trainable
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        f"this needs {missing.name}; install it with: pip install 'dshost[ray]'", name=missing.name
    ) from None

__all__ = ["start_local", "trainable"]
