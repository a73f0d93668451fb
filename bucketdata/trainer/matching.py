"""Finds a transform's encoder and target, and checks that the model fits them."""

from typing import Any

from bucketdata.arrays.ragged import INT64
from bucketdata.building.build import Build
from bucketdata.fields.answer import AnswerField
from bucketdata.fields.kind import kind_of
from bucketdata.fields.span import SpanField
from bucketdata.models.heads import ANSWERER, CLASSIFIER, head_in
from bucketdata.trainer.targets import Answers, Labels, Pieces, Spans, Target
from bucketdata.transforms.transform import Transform, active_fields

_TAGGER = 'ForTokenClassification'
_CAUSAL = ('ForCausalLM', 'LMHeadModel')
_MASKED = 'ForMaskedLM'
_HEADS = (_TAGGER, CLASSIFIER, ANSWERER, _MASKED, *_CAUSAL)
_SEVERAL_LABELS = 'multi_label_classification'


def target_of(transform: Transform, model: Any, build: Build | None, trained_on: Build | None) -> Target:
    """`build` is `None` where the targets are not read."""
    encoder, field = _encoder_and_target(transform, is_needed=build is not None)
    if field is None:
        return Labels(None, encoder)
    if hasattr(field, 'label2id') and hasattr(field, 'vocab'):
        _require_same_classes(field, model)
    if isinstance(field, SpanField):
        _require_head(field, model, _TAGGER)
        return Spans(field, encoder)
    if isinstance(field, AnswerField):
        _require_head(field, model, ANSWERER)
        builds = (each for each in (build, trained_on) if each is not None and field in each.transform.flattened_fields)
        return Answers(field, encoder, allow_none=any(not each.whole(field).lengths().all() for each in builds))
    if kind_of(field).windows:
        return _predicted_pieces(field, encoder, model, is_read=build is not None)
    if not hasattr(field, 'label2id') and (head := head_in(model, _MASKED, *_CAUSAL)) is not None:
        return Pieces(field, encoder, is_shifted=head_in(head, _MASKED) is None)
    return Labels(field, encoder) if build is None else _labels(field, encoder, model, build)


def _encoder_and_target(transform: Transform, is_needed: bool) -> tuple[Any, Any]:
    fields: list[Any] = active_fields(transform, training=True)
    inputs = active_fields(transform, training=False)
    encoders = [field for field in fields if kind_of(field).windows]
    sources = [
        field for field in encoders if field.predict != 'decoder' and (is_needed or field in inputs or field.predict)
    ]
    others = [field for field in fields if field not in inputs and field not in encoders]
    # As in a treebank, a LabelField may stand beside targets that are not meant.
    targets = [field for field in others if kind_of(field).is_label] or list(filter(_can_be_labels, others))
    targets += [field for field in encoders if field.predict]
    if len(sources) != 1 or (is_needed and len(targets) != 1):
        raise ValueError(
            'BucketTrainer needs one tokenizer.encoder() as the input, and one LabelField as a target, or else one '
            'SpanField, AnswerField, Field(use_vocab=False) or encoder(predict=); got '
            f"{fields}. With CoNLL, name the target's column, as in targets=['UPOS']."
        )
    return sources[0], targets[0] if len(targets) == 1 else None


def _can_be_labels(field: Any) -> bool:
    kind = kind_of(field)
    return hasattr(field, 'label2id') or (kind.has_ids and not (kind.uses_vocab or kind.has_pieces or kind.is_chart))


def _predicted_pieces(field: Any, encoder: Any, model: Any, is_read: bool) -> Target:
    if field.predict == 'decoder':
        if not is_read:
            raise ValueError(
                f'predict() scores {field.name!r}, so it needs transform.train(). To translate, call model.generate.'
            )
        return Pieces(field, encoder, is_shifted=False)
    if getattr(getattr(model, 'config', None), 'is_encoder_decoder', False):
        raise ValueError(
            f"An encoder-decoder model needs a source, and a target with predict='decoder'; got {field!r}."
        )
    is_causal = field.predict != 'masked'
    _require_head(field, model, *(_CAUSAL if is_causal else [_MASKED]))
    return Pieces(field, encoder, is_shifted=is_causal)


def _labels(field: Any, encoder: Any, model: Any, build: Build) -> Labels:
    ids = build.whole(field)
    has_tokens = all(column.has_tokens for column in ids.columns.values())
    classifier = head_in(model, CLASSIFIER)
    if kind_of(field).is_label:
        _require_no_scores(field, classifier)
        return Labels(field, encoder, is_by_word=has_tokens)
    if hasattr(field, 'label2id'):
        _require_head(field, model, CLASSIFIER)
        n_classes = len(field.labels)
        _require_problem(field, classifier, n_classes, _SEVERAL_LABELS, *[None] * (n_classes > 1))
        return Labels(field, encoder, has_classes=False)
    is_whole = not any(getattr(column, 'dtype', INT64).kind == 'f' for column in ids.columns.values())
    if classifier is None:
        if has_tokens and getattr(getattr(model, 'config', None), 'is_encoder_decoder', False):
            raise ValueError(
                f"A decoder's labels, ready ids too, need tokenizer.encoder({field.name!r}, predict='decoder')."
            )
        is_by_word = has_tokens and (is_whole or ids.common_length is None)
        if not is_by_word:
            _require_head(field, model, CLASSIFIER)
        return Labels(field, encoder, is_by_word, has_classes=is_whole)
    config = classifier.config
    if not has_tokens and is_whole and config.num_labels > 1 and config.problem_type != 'regression':
        return Labels(field, encoder)
    if has_tokens and (is_whole or ids.common_length is None):
        raise ValueError(
            f'{type(classifier).__name__} takes a number, or equally many floats, for each text, and field '
            f'{field.name!r} has other lists. For whole numbers, give it fn=per_token(float).'
        )
    n_scores = ids.common_length or 1 if has_tokens else 1
    _require_problem(field, classifier, n_scores, 'regression', _SEVERAL_LABELS, *[None] * (n_scores == 1))
    return Labels(field, encoder, has_classes=False)


def _require_head(field: Any, model: Any, *names: str) -> None:
    """A head of the user's own may take anything."""
    if head_in(model, *names) is None and (head := head_in(model, *_HEADS)) is not None:
        raise ValueError(f'{type(head).__name__} cannot learn field {field.name!r}. Load an AutoModel{names[0]}.')


def _require_problem(field: Any, classifier: Any, n_outputs: int, *problems: str | None) -> None:
    """Without a `problem_type`, a classifier takes several floats for several labels, and one for a score."""
    config = getattr(classifier, 'config', None)
    if config is not None and (config.num_labels != n_outputs or config.problem_type not in problems):
        raise ValueError(
            f'Field {field.name!r} needs a model with num_labels={n_outputs} and problem_type={problems[0]!r}, and '
            f'this has {config.num_labels} and {config.problem_type!r}. Pass those to from_pretrained.'
        )


def _require_no_scores(field: Any, classifier: Any) -> None:
    if classifier is None or classifier.config.num_labels != 1:
        return
    if len(field.labels) > 2 or any(
        _is_number(label) and float(label) != index for index, label in enumerate(field.labels)
    ):
        raise ValueError(
            f'With num_labels=1 the model is one of regression, and LabelField {field.name!r} would give it the ids of '
            f'its classes. For scores, use Field({field.name!r}, use_vocab=False), and for classes, pass '
            'id2label=field.id2label to the model.'
        )


def _is_number(label: Any) -> bool:
    try:
        float(label)
    except (TypeError, ValueError):
        return False
    return True


def _require_same_classes(field: Any, model: Any) -> None:
    """A config's made-up names, such as LABEL_0, say nothing of the order."""
    names = getattr(getattr(model, 'config', None), 'id2label', None) or {}
    own = [names[index] for index in sorted(names)]
    is_named = not all(str(name).startswith('LABEL_') for name in own)
    is_numbered = field.labels == list(range(len(field.labels)))
    if is_named and not is_numbered and own[: len(field.labels)] != list(field.label2id):
        raise ValueError(
            f'The model has the classes {own}, and field {field.name!r} has {field.labels}. '
            "Make the field with the model's as labels=, or the model with id2label=field.id2label."
        )
