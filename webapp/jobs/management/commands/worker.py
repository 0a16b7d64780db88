import threading
from typing import Any

from django.core.management.base import CommandParser
from kombu.transport import sqlalchemy

from inference.errors import Unavailable
from webapp.celery import app
from webapp.jobs import heartbeat
from webapp.jobs.kinds import QUEUES
from webapp.jobs.runner import TICK_SECONDS, JobRunner
from webapp.runtime import child_process, commands, sweeper


class Command(commands.Command):
    help = "Run only a Celery worker."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--queues", nargs="+", choices=QUEUES, default=list(QUEUES), help="default: both")

    def handle(self, *args: Any, queues: list[str], **options: Any) -> None:
        child_process.exit_with_parent()
        # The default is a second. As a transport option, this would be passed on to SQLAlchemy, which refuses it.
        sqlalchemy.Transport.polling_interval = TICK_SECONDS
        runner = JobRunner(queues)

        @app.task(name="look")
        def poll_jobs(job: int) -> None:
            runner.poll_jobs()

        # Celery holds no work, so it needs no shutdown of its own and can run beside the thread that takes signals.
        standalone_options = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
        controller = app.WorkController(hostname=runner.worker.name, pool="solo", queues=queues, **standalone_options)
        consumer = threading.Thread(target=controller.start, name="celery", daemon=True)
        consumer.start()
        sweeper.start_on_worker()
        try:
            with heartbeat.run_heartbeat(runner.worker.name):
                runner.watch(consumer.is_alive)
        finally:
            runner.stop()
        raise Unavailable("Celery has stopped. Check BROKER_URL.")
