"""A real S3 server, SeaweedFS."""

import json
from contextlib import suppress

import s3fs

from support.commands import background, free_port, wait_until

KEY, SECRET = "OARLOCKTESTKEY", "the-secret-of-the-test"


class Store:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        self._grpc = {name: free_port() for name in self._ports}
        url = f"http://127.0.0.1:{self._ports['s3']}"
        self.env = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.system = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=url, use_listings_cache=False
        )
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))

    def start(self):
        command = [
            "weed",
            "server",
            f"-dir={self._folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3",
        ]
        command += [
            f"-s3.config={self._folder}/users.json",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=30",
        ]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.preStopSeconds=0"]
        for name, port in self._ports.items():
            command += [f"-{name}.port={port}", f"-{name}.port.grpc={self._grpc[name]}"]
        self.server = self._stack.enter_context(
            background(*command, log=self._folder / "log", cwd=self._folder)
        )
        wait_until(self._is_up)

    def _is_up(self):
        assert self.server.process.poll() is None, self.server.output
        with suppress(Exception):
            self.system.makedirs("bucket", exist_ok=True)
            self.system.pipe("bucket/ready", b"yes" * 1000)
            return True
