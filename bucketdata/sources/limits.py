"""The most that any format reads."""

MAX_LINE_BYTES = 1 << 20
MAX_SENTENCE_BYTES = 1 << 24
MAX_SENTENCE_TOKENS = 100_000
MAX_FAULTS_PER_CHUNK = 10_000
TOO_LONG = (
    f'the sentence exceeds {MAX_SENTENCE_TOKENS:,} tokens or {MAX_SENTENCE_BYTES >> 20} MiB. '
    'Are the breaks between sentences missing, or is this another format?'
)
