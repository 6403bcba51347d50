"""Hashes of JSON values."""

import hashlib
import json
from collections.abc import Mapping


def digest(value: object) -> str:
    canonical = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def fingerprint_of(stored_plan: Mapping[str, object]) -> str:
    return digest({key: value for key, value in stored_plan.items() if key != "fingerprint"})
