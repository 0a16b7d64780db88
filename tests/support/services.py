"""Real PostgreSQL, Redis, RabbitMQ, MinIO and nginx servers on loopback.

`python -m tests.support.services COMMAND...` runs a command with TEST_DATABASE_URL set to a new PostgreSQL server.
"""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

from tests.support.requirements import require_program
from tests.support.servers import wait_until
from tests.support.site import ROOT, find_free_port


class Service:
    stop_signal = signal.SIGTERM
    account = {}

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="whetstone-service-"))
        self.port = find_free_port()
        self.environment = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self):
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, self.build_command())),
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=os.environ | self.environment,
                start_new_session=True,
                **self.account,
            )
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), 180)
        assert self.process.poll() is None, (self.directory / "log").read_text()

    def stop(self):
        self.process.send_signal(self.stop_signal)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class Postgres(Service):
    stop_signal = signal.SIGQUIT  # As in a crash: no checkpoint, and recovery at the next start.

    def __init__(self):
        super().__init__()
        self.bin = Path(require_program("initdb", sorted(Path("/usr/lib/postgresql").glob("*/bin")))).resolve().parent
        if os.geteuid() == 0:  # It refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid}
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)
        initdb = [self.bin / "initdb", "-D", "data", "-U", "whetstone", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(
            [*initdb, "--locale=C.UTF-8"], cwd=self.directory, check=True, capture_output=True, **self.account
        )
        self.url = f"postgres://whetstone@127.0.0.1:{self.port}/postgres"

    def build_command(self):
        return [self.bin / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "", "-F", "-N", 200]

    def is_ready(self):
        import psycopg

        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True
        return False


class Redis(Service):
    stop_signal = signal.SIGKILL

    def build_command(self):
        self.url = f"redis://127.0.0.1:{self.port}/0"
        return [require_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]


class RabbitMQ(Service):
    stop_signal = signal.SIGKILL

    def __enter__(self):
        self.mapper = PortMapper().__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.mapper.__exit__(*error)

    def build_command(self):
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        settings = {
            "NODENAME": "whetstone@localhost",
            "NODE_IP_ADDRESS": "127.0.0.1",
            "NODE_PORT": self.port,
            "DIST_PORT": find_free_port(),
            "MNESIA_BASE": self.directory,
            "LOG_BASE": self.directory,
            "ENABLED_PLUGINS_FILE": self.directory / "plugins",
            "SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none",
        }
        self.environment = {f"RABBITMQ_{name}": str(value) for name, value in settings.items()}
        self.environment |= {"HOME": str(self.directory), "ERL_EPMD_PORT": str(self.mapper.port)}
        # Debian's script on the PATH insists on the system's own account and directories.
        return [shutil.which("/usr/lib/rabbitmq/bin/rabbitmq-server") or require_program("rabbitmq-server")]


class PortMapper(Service):
    """Erlang would otherwise start one that outlives it."""

    def build_command(self):
        return [require_program("epmd"), "-address", "127.0.0.1", "-port", self.port]


class MinIO(Service):
    stop_signal = signal.SIGKILL

    def build_command(self):
        self.environment = {"MINIO_ROOT_USER": "whetstone", "MINIO_ROOT_PASSWORD": "whetstone"}
        self.environment |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        return [require_program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}", "data"]

    def create_bucket(self):
        """The settings that use it."""
        import boto3

        name, url = uuid.uuid4().hex, f"http://127.0.0.1:{self.port}"
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="whetstone", aws_secret_access_key="whetstone"
        )
        client.create_bucket(Bucket=name)
        keys = {"AWS_ACCESS_KEY_ID": "whetstone", "AWS_SECRET_ACCESS_KEY": "whetstone"}
        return keys | {
            "S3_BUCKET": name,
            "S3_ENDPOINT_URL": url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


class Nginx(Service):
    """deploy/nginx.conf, with nothing changed but the addresses."""

    def configure_upstreams(self, *ports):
        site = (ROOT / "deploy/nginx.conf").read_text().replace("listen 8080", f"listen 127.0.0.1:{self.port}")
        site = site.replace("server web:8000;", "".join(f"server 127.0.0.1:{port};" for port in ports))
        temporary = "".join(
            f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        frame = "daemon off; master_process off; pid pid; events {} http { access_log off; %s\n%s }"
        (self.directory / "nginx.conf").write_text(frame % (temporary, site))
        return self

    def build_command(self):
        return [require_program("nginx"), "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"]


if __name__ == "__main__":
    with Postgres() as server:
        status = subprocess.call(sys.argv[1:], env=os.environ | {"TEST_DATABASE_URL": server.url})
    sys.exit(status)
