from pydantic import Field

from vocab_ray.settings import Settings


class ClusterSettings(Settings):
    """Where to run"""

    address: str | None = Field(
        None, description="Ray cluster to join, or `local` for a private one (default: RAY_ADDRESS, else this machine)"
    )
