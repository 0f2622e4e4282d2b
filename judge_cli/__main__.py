"""Lets `torchrun -m judge_cli` and `python -m judge_cli` run the command."""

from judge_cli.main import main

main()
