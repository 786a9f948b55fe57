from outsize.options.kinds import MAX_COUNT as MAX_COUNT
from outsize.options.kinds import choice


def choose(option: str, value: str, choices: tuple[str, ...]) -> str:
    return str(choice(*choices).parse(value, option))
