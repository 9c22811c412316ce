"""What can be evaluated: a name, one of its versions, or another server."""

from roundhouse.core.errors import InvalidRequest
from roundhouse.evals.asking import Contestant
from roundhouse.pool.names.changes import Change
from roundhouse.pool.pool import Pool
from roundhouse.pool.settings import Settings
from roundhouse.store.files.holds import Hold
from roundhouse.store.resolving.sources import is_url


async def contestant_of(pool: Pool, model: str) -> Contestant:
    """During a split, a name is its settled version. A URL may end in `#MODEL`."""
    if is_url(model):
        url, _, chosen = model.partition("#")
        with Hold(pool.instance.database) as hold:
            version = await pool.resolve(hold, Change(url, options={"model": chosen} if chosen else None), Settings())
        return Contestant(pool.fleet, url, version.spec)
    name, wanted = pool.named(model := pool.resolved(model)), model.partition("@")[2]
    if not name.serving:
        raise InvalidRequest(f"{name.name} has no version yet.", "models")
    return Contestant(pool.fleet, name.name, (name.version(wanted) if wanted else name.serving[0]).spec, name.settings)
