"""Reading files as people save them, and writing results that appear whole or not at all."""

from longctx.files.cache_folder import cache_root, make_private_folder
from longctx.files.headers import check_version, interpreting, naming_file, plain_names, read_versioned
from longctx.files.json_files import (
    append_line,
    parse_json,
    read_json,
    read_json_object,
    read_lines,
    write_json,
    write_lines,
)
from longctx.files.replacing import FileKind, check_kind, check_result_file, check_writable, plot_path
from longctx.files.text import open_text, read_settings_text, read_text
from longctx.files.writing import (
    check_new_file,
    exclusive,
    naming_full_disk,
    new_file,
    new_folder,
    remove,
    remove_abandoned,
    write_text,
)
