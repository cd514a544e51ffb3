"""An MkDocs hook that lays the site out as the repository is, so that one link works in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PATTERNS = "*.md", "LICENSE", "docs/**/*.*", "notebooks/*.ipynb"


class Listing(File):
    def is_documentation_page(self) -> bool:
        return True


@event_priority(100)  # Before the notebooks are converted.
def on_files(files: Files, config: MkDocsConfig) -> Files:
    found = [file for file in files if file.src_dir != config.docs_dir]  # The theme's.
    for path in (path for pattern in PATTERNS for path in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        found.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    for path in ROOT.glob("examples/*.py"):
        name = path.relative_to(ROOT).as_posix()
        page = f"# `{name}`\n\n```python\n{path.read_text('utf-8')}```\n"
        found.append(Listing.generated(config, name, content=page))
    return Files(found)
