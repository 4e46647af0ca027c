"""For the reference: a docstring's closing example is shown as code, and a faulty docstring stops the build."""

import logging

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>>" in obj.docstring.value:
            text, prompt, example = obj.docstring.value.partition(">>>")
            obj.docstring.value = f"{text}```pycon\n{prompt}{example}\n```"


class RaiseWarnings(logging.Handler):
    """Zensical's `--strict` covers links, and only prints what griffe finds in a docstring."""

    def emit(self, record):
        raise ValueError(record.getMessage())


logging.getLogger("mkdocs.plugins.griffe").addHandler(RaiseWarnings(logging.WARNING))
