"""Write a diagnosis as a web page."""

from calispan.pipeline.jobs.diagnose import diagnosed
from calispan.pipeline.publishing.outputs import PathArg, checked_output, job_inputs
from calispan.pipeline.publishing.publish import publish_one
from calispan.pipeline.publishing.results import RunsLike
from calispan.pipeline.report.diagnosis import Diagnosis
from calispan.pipeline.report.diagnosis_page import diagnosis_page
from calispan.pipeline.report.page import check_page_name
from calispan.tasks.core.runs import Runs
from calispan.tasks.frontends import ModelLike, load_model
from calispan.tasks.storage.paths import as_path
from calispan.tasks.support.python_terms import public


@public
def report(
    runs: RunsLike,
    model: ModelLike | None,
    output: PathArg,
    *,
    against: RunsLike | None = None,
    overwrite: bool = False,
) -> Diagnosis:
    """Write the findings of `diagnose`, with plots and a table of tensors, as one web page.

    Args:
        runs: A recording, or its file.
        model: The recorded model, which names the tensors of ONE's formats.
        output: A name that ends in .html.
        against: Another recording of the same model, to check for drift.
        overwrite: Replace an existing output.
    """
    check_page_name(output)
    model = None if model is None else load_model(model)
    files = [as_path(given) for given in (runs, against) if not isinstance(given, Runs | None)]
    target = checked_output(output, overwrite, [*files, *job_inputs(None, model)])
    found = diagnosed(runs, model, against, target.path.absolute().parent)
    subject = model.path.name if model else "" if isinstance(runs, Runs) else files[0].name
    page = diagnosis_page(found, subject)
    publish_one(target, lambda path: path.write_bytes(page))
    return found
