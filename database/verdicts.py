"""Taking back a record that a later check has found to be wrong."""

from database import codec
from database.schema import records
from database.store import Store


def disqualify(store: Store, record_id: int, status: str, reason: str | None) -> None:
    """Turn a good record into a failed one, so that no look-up returns it again."""
    failed = {"status": status, "reason": reason and codec.storable(reason), "confirmed": False}
    untimed = {"latency_s": None, "first_latency_s": None, "timings_s": "[]"}
    update = records.update().where(records.c.id == record_id)
    store.connection.write(lambda sql: sql.execute(update, failed | untimed))
