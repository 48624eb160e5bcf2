"""Runs one stand-in command: ``main.py SYSTEM FOLDER COMMAND ARGUMENTS...``."""

import sys

from lsf_commands import LsfCommands
from pbs_commands import PbsCommands
from spool import Refusal, Spool

if __name__ == "__main__":
    system, folder, command, *arguments = sys.argv[1:]
    spool = Spool(folder)
    commands = LsfCommands(spool) if system == "lsf" else PbsCommands(spool, system == "torque")
    try:
        sys.exit(getattr(commands, command)(arguments))
    except Refusal as refusal:
        message, status = refusal.args
        print(message, file=sys.stderr)
        sys.exit(status)
