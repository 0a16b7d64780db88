import sys
from typing import Any

from webapp.runtime import commands
from webapp.site import doctor


class Command(commands.Command):
    help = "Say which devices and backends will be used, and serve and tune a tiny model on each."
    needs_database = False

    def handle(self, *args: Any, **options: Any) -> None:
        hardware, checks = doctor.describe_hardware(), []
        cpu = hardware["cpu"]
        gpus = "; ".join(f"{gpu['name']}, {gpu['memory_gb']} GB" for gpu in hardware["gpus"])
        self.print_line(f"CPU       {cpu['cores']} cores, {cpu['memory_gb']} GB" + ", fast bfloat16" * cpu["bfloat16"])
        self.print_line(f"GPUs      {gpus}; driver {hardware['driver']}" if gpus else "GPUs      none")
        self.print_line(
            f"torch     {hardware['torch']}\nServing   {hardware['serving']}\nTraining  {hardware['training']}\n"
        )
        for result in doctor.run_checks():
            checks.append(result)
            self.print_line(
                f"{'ok' if result['ok'] else 'FAILED':6}  {result['device']} {result['check']}: {result['detail']}"
            )
        ok = all(result["ok"] for result in checks)
        self.report(hardware | {"checks": checks, "ok": ok}, "\nEvery check passed." if ok else "\nA check failed.")
        if not ok:
            sys.exit(1)

    def print_line(self, line: str) -> None:
        if not self.json:
            self.stdout.write(line + "\n")
            self.stdout.flush()
