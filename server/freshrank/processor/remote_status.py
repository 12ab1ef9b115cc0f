"""What is reported about tables or features in a remote store."""

from typing import TYPE_CHECKING

from freshrank.service.status import RemoteStatus

if TYPE_CHECKING:
    from session_group.tables.remote.version import RemoteVersion


def remote_status(part: str, version: "RemoteVersion") -> RemoteStatus:
    source = version.source
    return RemoteStatus(part, source.base.store_name, version.floor, version.changed_bytes, *source.counts())
