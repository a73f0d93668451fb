"""Checks that a model can learn a target. Where they do not fit, its loss often runs, and teaches something else."""

from typing import Any

from bucketdata.models.heads import ANSWERER, CAUSAL, CLASSIFIER, MASKED, TAGGER, head_in, is_stock
from bucketdata.trainer.matching import has_classes
from bucketdata.trainer.targets import Labels, Target

_SEVERAL_LABELS = 'multi_label_classification'


def require_fit(target: Target, model: Any) -> None:
    """For the loss of a head of transformers. One of the user's own may take anything."""
    field = target.field
    head = head_in(model, TAGGER, CLASSIFIER, ANSWERER, MASKED, *CAUSAL, 'ForConditionalGeneration')
    if head is None or not is_stock(head) or getattr(field, 'predict', None) == 'decoder':
        return
    if head.config.is_encoder_decoder and head_in(head, CLASSIFIER, ANSWERER, TAGGER) is None:
        raise ValueError(
            f'{type(head).__name__} needs a source, and as its target, ready ids too, '
            f"tokenizer.encoder({field.name!r}, predict='decoder')."
        )
    if head_in(head, *target.heads) is None:
        remedy = (
            ' or, if the lists are scores of the whole text, make them equally many floats with fn=per_token(float)'
        )
        is_doubtful = isinstance(target, Labels) and target.is_by_word and not has_classes(field)
        raise ValueError(
            f'{type(head).__name__} cannot learn field {field.name!r}. '
            f'Load an AutoModel{target.heads[0]}{remedy * is_doubtful}.'
        )
    if isinstance(target, Labels) and target.n_scores:
        _require_problem(field, head.config, target.n_scores)
    elif has_classes(field) and head_in(head, TAGGER, CLASSIFIER) is not None:
        _require_room(field, head.config)


def require_same_classes(field: Any, model: Any) -> None:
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


def _require_problem(field: Any, config: Any, n_outputs: int) -> None:
    """Without a `problem_type`, a classifier takes one float for a score, and several for several labels."""
    inferred = config.problem_type or ('regression' if n_outputs == 1 else _SEVERAL_LABELS)
    wanted = _SEVERAL_LABELS if has_classes(field) else 'regression'
    # Scores may also be the soft targets of several labels, if the model says so itself.
    is_meant = inferred == wanted or config.problem_type == _SEVERAL_LABELS
    if config.num_labels != n_outputs or not is_meant:
        raise ValueError(
            f'Field {field.name!r} needs a model with num_labels={n_outputs} and problem_type={wanted!r}, and '
            f'this has {config.num_labels} and {config.problem_type!r}. Pass those to from_pretrained.'
        )


def _require_room(field: Any, config: Any) -> None:
    """One output can learn two classes as 0 and 1, unless those are other numbers themselves."""
    labels = field.labels
    are_other_numbers = any(_is_number(label) and float(label) != index for index, label in enumerate(labels))
    if config.num_labels == 1 and (len(labels) > 2 or are_other_numbers):
        raise ValueError(
            f'With num_labels=1 the model is one of regression, and LabelField {field.name!r} would give it the ids of '
            f'its classes. For scores, use Field({field.name!r}, use_vocab=False), and for classes, pass '
            'id2label=field.id2label to the model.'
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
