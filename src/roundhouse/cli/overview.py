"""`roundhouse --help`: the commands by job, with the first things first."""

from typing import Any

from typer.core import TyperGroup

SECTIONS = {
    "Start": [
        ("run HuggingFaceTB/SmolLM2-360M-Instruct", "Chat in the terminal."),
        ("serve chat=./model --detach", "Run the server."),
        ("pull Qwen/Qwen3-0.6B", "Download and prepare a model."),
        ("list", "List every name. So does ls."),
        ("show chat", "Show a name's source and settings."),
        ("ps", "Show what is in memory."),
        ("stop", "Stop the server."),
    ],
    "Move from Ollama": [
        ("import ollama", "Take over its models, or a folder's."),
        ("create mario -f Modelfile", "Make a name from a Modelfile."),
        ("cp chat backup", "Give a version another name."),
    ],
    "Change a model while it serves": [
        ("swap chat ./new --split 0.1", "Point a name at a model."),
        ("split chat 1", "Show, move or end a split."),
        ("rollback chat", "Go back a version."),
        ("history chat", "List its versions: when, who, why."),
        ("apply --dry-run", "Bring names to the config file."),
        ("set chat temperature=0.2", "Change a name's settings."),
    ],
    "Fine-tune": [
        ("traffic support", "List a name's recorded conversations."),
        ("data preview tickets.csv", "See how a dataset is read."),
        ("train chat tickets.csv --name support", "Train an adapter, and serve it."),
        ("eval chat support tickets.csv", "See which is better on your data."),
        ("jobs show JOB", "List and manage training jobs."),
        ("export support ./out", "Write an adapter or merged weights."),
    ],
    "Serve your own code": [
        ("pipeline serve triage.py", "Check, run and serve pipelines."),
        ("install ./shout", "Register a module."),
        ("modules", "List the installed modules."),
        ("uninstall shout", "Forget a module."),
        ("serving start -m shout", "Serve with PaddleHub's flags."),
    ],
    "Free memory and disk": [
        ("unload chat", "Free a model's memory."),
        ("load chat", "Load it before it is asked for."),
        ("rm chat", "Remove a name and its files."),
        ("prune --keep 2", "Remove the files that no name uses."),
    ],
    "Look after the server": [
        ("keys create shop", "Make, list and revoke API keys."),
        ("usage", "Show who used what, by day."),
        ("backup home.zip", "Save what cannot be made again."),
        ("restore home.zip", "Bring that into an empty home."),
        ("logs --follow", "Show the server's log."),
        ("doctor", "Say what this machine can do."),
    ],
}


class Overview(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(len(example) for rows in SECTIONS.values() for example, _ in rows)
        for title, rows in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(example.ljust(width), summary) for example, summary in rows], width)
        formatter.write_paragraph()
        formatter.write_text("'roundhouse COMMAND --help' says more.")
