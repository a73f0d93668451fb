"""Programs on a table, whose states, parts and cache the second release stored in format_2/tables."""

from pathlib import Path

from bucketdata import Arrow, Dataset, Field, Mixture, RawField

STORED = Path(__file__).with_name('format_2') / 'tables'


def table(**options):
    return Dataset(
        Arrow({'ids': Field('ids', use_vocab=False), 'tags': RawField('tags')}), STORED / 'x.parquet', **options
    )


def loaders(**options):
    shapes = {
        'dataset': table(**options),
        'view': table(**options).select(range(3, 20)),
        'mixture': Mixture({'a': table(**options), 'b': table(**options).select(range(9))}),
    }
    return {name: data.build(6, 2, True).loader for name, data in shapes.items()}


def served(loader):
    return [batch[0].tolist() for batch in loader]
