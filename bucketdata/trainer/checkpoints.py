"""What a checkpoint holds of the data, and which checkpoints are whole. See docs/stored-formats.md."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from bucketdata.errors import StateError
from bucketdata.files.outputs import atomic_file
from bucketdata.loading.loader import DataLoader

logger = logging.getLogger(__name__)

STATE_FILE = 'bucketdata.json'
STATE_FORMAT = 1


def last_whole(folder: str) -> Path:
    """The latest checkpoint in a folder that was written to its end."""
    found = [path for path in Path(folder).glob('checkpoint-*') if re.fullmatch(r'checkpoint-\d+', path.name)]
    for path in sorted(found, key=lambda path: -int(path.name.partition('-')[2])):
        if _step_if_whole(path) is not None:
            return path
        logger.warning('%s was cut short, and is passed over.', path)
    raise ValueError(f'No valid checkpoint found in {folder}. To start anew, leave resume_from_checkpoint out.')


def step_of(checkpoint: Path) -> int:
    if (step := _step_if_whole(checkpoint)) is None:
        raise StateError(
            f'{checkpoint} is missing, or was cut short. Pass resume_from_checkpoint=True for the last whole one.'
        )
    return step


def save_position(checkpoint: Path, classes: list[Any], loader_state: dict[str, Any]) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    with atomic_file(checkpoint / STATE_FILE) as file:
        file.write(json.dumps({'format': STATE_FORMAT, 'classes': classes, 'loader': loader_state}).encode())


def restore_position(checkpoint: Path, classes: list[Any], loader: DataLoader) -> None:
    path = checkpoint / STATE_FILE
    if not path.exists():
        raise StateError(f'{path} is missing, so the position in the data is unknown. Resume an earlier checkpoint.')
    state = json.loads(path.read_bytes())
    if state['format'] != STATE_FORMAT:
        raise StateError(
            f'{path} has format {state["format"]}, and this release reads {STATE_FORMAT}. Upgrade bucketdata.'
        )
    if state['classes'] != classes:
        raise StateError(f'{checkpoint} was trained on other classes. Pass labels={state["classes"]}.')
    try:
        loader.load_state_dict(state['loader'])
    except StateError as error:
        remedy = f'begin a new run with the weights of {checkpoint}'
        raise StateError(str(error).replace('start an epoch with set_epoch()', remedy)) from None


def _step_if_whole(checkpoint: Path) -> int | None:
    """`None` for a checkpoint that lacks the Trainer's own state, which is written last."""
    try:
        return int(json.loads((checkpoint / 'trainer_state.json').read_bytes())['global_step'])
    except (FileNotFoundError, NotADirectoryError, json.JSONDecodeError):
        return None
