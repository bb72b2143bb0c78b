"""Print command-line.md, from the commands themselves. `make docs` runs it."""

from collections import defaultdict

from typer.main import get_command

from diki.cli import app

INTRODUCTION = """\
# The command line

`make docs` writes this page from the code. `python -m diki` is the same program.
[Results](results.md) go to standard output, and warnings to standard error. The exit code is 1
after a failure or an unreadable image, 2 after a wrong call, and 130 after Ctrl-C.
"""
SHARED_FROM = 3  # commands


def commands(group, words=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield " ".join((*words, name)), command


def usage(argument):
    name = argument.metavar or argument.name.upper()
    return name if argument.required or name.startswith("[") else f"[{name}]"


def line(option):
    value = "" if option.is_flag else f" {option.metavar or option.name.upper()}"
    default = getattr(option.default, "value", option.default)
    has_default = not (option.is_flag or option.required or default is None)
    notes = " Required." if option.required else f" [default: {default}]" * has_default
    return f"- `{option.opts[0]}{value}`: {option.help or ''}{notes}"


def page():
    found, users = dict(commands(get_command(app))), defaultdict(list)
    for name, command in found.items():
        for option in (it for it in command.params if it.param_type_name == "option"):
            users[line(option)].append(name)
    shared, parts = defaultdict(list), [INTRODUCTION]
    for name, command in found.items():
        arguments = [usage(it) for it in command.params if it.param_type_name == "argument"]
        parts.append(f"## `{' '.join(['diki', name, *arguments])}`\n\n{command.help}\n")
        if own := [text for text, its in users.items() if name in its and len(its) < SHARED_FROM]:
            parts.append("\n".join(own) + "\n")
    for text, names in users.items():
        if len(names) >= SHARED_FROM:
            shared[", ".join(f"`{name}`" for name in names)].append(text)
    parts.append("## Shared options\n")
    parts += [f"In {names}:\n\n" + "\n".join(lines) + "\n" for names, lines in shared.items()]
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
