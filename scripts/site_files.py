"""A MkDocs hook. The site keeps the repository's layout, so that the same relative links work in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parent.parent
_CONTENT = (
    "*.md",
    "docs/**/*.*",
    "benchmarks/README.md",
    "examples/README.md",
    "examples/**/*.py",
    "deploy/helm/*/values.yaml",
)


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in _CONTENT for path in sorted(ROOT.glob(pattern))]
    return Files(
        [*theme, *(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)]
    )
