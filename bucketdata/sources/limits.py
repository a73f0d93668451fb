"""The most that any format reads."""

from bucketdata.support.checks import whole_number

MAX_LINE_BYTES = 1 << 20
MAX_SENTENCE_BYTES = 1 << 24
MAX_SENTENCE_TOKENS = 100_000
MAX_FAULTS_PER_CHUNK = 10_000
TOO_LONG = (
    f'the sentence exceeds {MAX_SENTENCE_TOKENS:,} tokens or {MAX_SENTENCE_BYTES >> 20} MiB. '
    'Are the breaks between sentences missing, or is this another format?'
)
# Ends the message of a fault that leaves the rest of its file in doubt.
UNSKIPPABLE = "on_error='skip' cannot leave this out, since its end is not known."


def check_split_at(split_at: int | None) -> None:
    if split_at is not None and whole_number('split_at', split_at) > MAX_SENTENCE_TOKENS:
        raise ValueError(f'split_at must be at most {MAX_SENTENCE_TOKENS:,}, got {split_at}.')
