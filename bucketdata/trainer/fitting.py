"""Checks that a model can learn a target. Where they do not fit, its loss often runs, and teaches something else."""

from typing import Any

from bucketdata.fields.kind import kind_of
from bucketdata.models.families import learns_prompt
from bucketdata.models.heads import ANSWERER, CAUSAL, CLASSIFIER, MASKED, TAGGER, has_stock_forward, head_in
from bucketdata.trainer.targets import Answers, Target
from bucketdata.transforms.transform import Transform, all_fields

_ONE_LABEL = 'single_label_classification'
_SEVERAL_LABELS = 'multi_label_classification'


def require_fit(target: Target, model: Any) -> None:
    """Raise unless the head's own loss can learn the target. A head that the user wrote may take anything."""
    field = target.field
    kind = kind_of(field)
    head = head_in(model, TAGGER, CLASSIFIER, ANSWERER, MASKED, *CAUSAL, 'ForConditionalGeneration')
    if head is None or not has_stock_forward(head) or kind.feeds_decoder:
        return
    if head.config.is_encoder_decoder and head_in(head, CLASSIFIER, ANSWERER, TAGGER) is None:
        raise ValueError(
            f'{type(head).__name__} needs an encoder for the source, and one for the target, even if that is ready '
            f"ids. Make the target with tokenizer.encoder({field.name!r}, predict='decoder')."
        )
    if head_in(head, *target.heads) is None:
        remedy = f'Load an AutoModel{target.heads[0]}'
        if target.is_by_word and not kind.has_classes:
            remedy += (
                ' or, if the lists are scores of the whole text, make them equally many floats with fn=per_token(float)'
            )
        raise ValueError(f'{type(head).__name__} cannot learn field {field.name!r}. {remedy}.')
    if target.n_scores:
        _require_problem_type(field, head.config, target.n_scores)
    elif kind.has_classes and head_in(head, TAGGER, CLASSIFIER) is not None:
        _require_num_labels(field, head.config, is_by_word=TAGGER in target.heads)


def require_readable(target: Target, model: Any, is_packed: bool) -> None:
    """Raise if the model's outputs would be wrong, whatever the loss, and for predictions too."""
    if isinstance(target, Answers) and learns_prompt(model):
        raise ValueError('A learned prompt would shift the positions of the answers. Use LoRA.')
    head = head_in(model, CLASSIFIER)
    if head is None or not has_stock_forward(head) or not hasattr(head, 'score'):
        return
    pad = target.encoder.windows.frame.pad
    if head.config.pad_token_id != pad and (head.config.pad_token_id is None or not is_packed):
        raise ValueError(
            f"{type(head).__name__} finds a text's last piece by its pad_token_id, {head.config.pad_token_id}, and the "
            f'tokenizer pads with {pad}. Set model.config.pad_token_id = {pad}.'
        )


def known_classes(field: Any) -> list[Any] | None:
    """`None` for a field without classes, and for one that was never built, which predicting does not need."""
    is_known = field is not None and kind_of(field).has_classes and hasattr(field, 'vocab')
    return field.labels if is_known else None


def require_trained_classes(field: Any, trained: Transform) -> None:
    """Raise unless the field numbers its classes as the training data's field of that name does."""
    for other in all_fields(trained):
        theirs = known_classes(other) if other.name == field.name else None
        if theirs and any(own != their for own, their in zip(field.labels, theirs, strict=False)):
            raise ValueError(
                f'Field {field.name!r} has the classes {field.labels} here, and {theirs} in the training data. '
                'Read both with one transform.'
            )


def require_same_classes(field: Any, model: Any) -> None:
    """Raise if the model's config names other classes. Made-up names, such as LABEL_0, say nothing of the order."""
    names = getattr(getattr(model, 'config', None), 'id2label', None) or {}
    own = [names[index] for index in sorted(names)]
    is_named = not all(str(name).startswith('LABEL_') for name in own)
    is_numbered = field.labels == list(range(len(field.labels)))
    if is_named and not is_numbered and own[: len(field.labels)] != list(field.label2id):
        raise ValueError(
            f'The model has the classes {own}, and field {field.name!r} has {field.labels}. '
            "Make the field with the model's as labels=, or the model with id2label=field.id2label."
        )


def _require_problem_type(field: Any, config: Any, n_outputs: int) -> None:
    """Without a `problem_type`, a classifier learns one float as a score, and several floats as several labels."""
    inferred = config.problem_type or ('regression' if n_outputs == 1 else _SEVERAL_LABELS)
    wanted = _SEVERAL_LABELS if kind_of(field).has_classes else 'regression'
    # Scores may also be the soft targets of several labels, if the model says so itself.
    is_meant = inferred == wanted or config.problem_type == _SEVERAL_LABELS
    if config.num_labels != n_outputs or not is_meant:
        raise ValueError(
            f'Field {field.name!r} needs a model with num_labels={n_outputs} and problem_type={wanted!r}, and '
            f'this has {config.num_labels} and {config.problem_type!r}. Pass those to from_pretrained.'
        )


def _require_num_labels(field: Any, config: Any, is_by_word: bool) -> None:
    """Raise unless the model has an output for each class.

    A single output will do for two classes, which it learns as 0 and 1. It will not if the classes are themselves other
    numbers, such as 1 and 5, since the user then means scores.
    """
    labels = field.labels
    are_other_numbers = any(_is_number(label) and float(label) != index for index, label in enumerate(labels))
    if config.num_labels == 1 and (len(labels) > 2 or are_other_numbers):
        raise ValueError(
            f'With num_labels=1 the model is one of regression, and LabelField {field.name!r} would give it the ids of '
            f'its classes. For scores, use Field({field.name!r}, use_vocab=False), and for classes, pass '
            'id2label=field.id2label to the model.'
        )
    if config.num_labels > 1 and not is_by_word and config.problem_type not in (None, _ONE_LABEL):
        raise ValueError(
            f'Field {field.name!r} gives a text one class, and the model has problem_type={config.problem_type!r}. '
            f'Pass problem_type={_ONE_LABEL!r} to from_pretrained.'
        )
    if 1 < config.num_labels < len(labels):
        raise ValueError(
            f'The model has {config.num_labels} classes, and field {field.name!r} has {len(labels)}. '
            'Pass id2label=field.id2label to the model.'
        )


def _is_number(label: Any) -> bool:
    try:
        float(label)
    except (TypeError, ValueError):
        return False
    return True
