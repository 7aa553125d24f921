"""python -m harness.train"""

from harness.cli.command import run_command
from harness.cli.online_flags import TrainFlags as Flags


def main(flags: Flags) -> None:
    flags.check_mode()
    if flags.online:
        online_config = flags.create_online_config()
        from harness.training.online.job import train_online  # torch is slow to import

        result = train_online(online_config)
    else:
        config = flags.create_training_config()
        from harness.training.supervised import train_model

        result = train_model(config)
    from harness.training.summary import print_summary

    print_summary(result, flags.init)


if __name__ == "__main__":
    run_command(Flags, main)
