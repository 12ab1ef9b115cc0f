import subprocess
import sys

import freshrank_client


def test_the_messages_are_imported_without_grpcio():
    program = "import sys, freshrank_client._messages, freshrank_client._codec; sys.exit('grpc' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_every_public_name_is_there():
    assert all(getattr(freshrank_client, name).__name__ == name for name in freshrank_client.__all__)
    assert set(freshrank_client.__all__) <= set(dir(freshrank_client))
    assert not hasattr(freshrank_client, "Absent")
