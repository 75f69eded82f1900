//! Checks that imports run one way, that type names are unique, and that the table in `docs/architecture.md` is true.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// Such as `["member", "cache"]`.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

fn read_modules(folder: &Path, parent: &[String], modules: &mut BTreeMap<Module, String>) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let module = [parent, &[path.file_stem().unwrap().to_str().unwrap().to_owned()]].concat();
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            modules.insert(module, std::fs::read_to_string(path).unwrap());
        }
    }
}

/// Every path such as `a::b`, with groups in braces spread out. Comments and tests are skipped.
fn paths(source: &str) -> Vec<Vec<&str>> {
    let code = source.lines().take_while(|line| !line.ends_with("mod tests {"));
    let (mut paths, mut groups, mut path) = (Vec::new(), Vec::<Vec<&str>>::new(), Vec::new());
    let mut continues = false;
    for line in code.map(|line| line.split("//").next().unwrap()) {
        let is_word = |character: char| character.is_alphanumeric() || character == '_';
        let mut rest = line.trim_start();
        while let Some(first) = rest.chars().next() {
            let length = match first {
                _ if is_word(first) => rest.find(|it| !is_word(it)).unwrap_or(rest.len()),
                _ if rest.starts_with("::") => 2,
                _ => first.len_utf8(),
            };
            let token = &rest[..length];
            match token {
                "::" => {}
                "{" if continues => groups.push(std::mem::take(&mut path)),
                _ if continues => path.push(token),
                _ => {
                    paths.push(std::mem::take(&mut path));
                    if token == "}" {
                        groups.pop();
                    } else if is_word(first) {
                        path = [groups.last().map_or(&[][..], Vec::as_slice), &[token]].concat();
                    }
                }
            }
            (continues, rest) = (token == "::", rest[length..].trim_start());
        }
    }
    paths.retain(|path| path.len() > 1);
    paths
}

fn imports() -> Imports {
    let mut modules = sources();
    // These hold only tests, or only the entry point.
    let is_skipped =
        |name: &String| ["simulation", "tests", "layout", "lib", "main"].contains(&name.as_str());
    modules.retain(|module, _| !module.iter().any(is_skipped));
    let resolve = |from: &Module, path: Vec<&str>| {
        let mut target = from.clone();
        for segment in path {
            match segment {
                "crate" => target.clear(),
                "super" => drop(target.pop()),
                name => target.push(name.to_owned()),
            }
        }
        let mut prefixes = (1..=target.len()).rev().map(|length| target[..length].to_vec());
        prefixes.find(|prefix| modules.contains_key(prefix)).filter(|found| found != from)
    };
    let imports_of = |(module, source): (&Module, &String)| {
        (
            module.clone(),
            paths(source).into_iter().filter_map(|path| resolve(module, path)).collect(),
        )
    };
    modules.iter().map(imports_of).collect()
}

#[test]
fn no_file_is_part_of_an_import_circle() {
    let mut left = imports();
    assert!(left.values().flatten().count() > 300, "the imports were not found");
    // A file that imports none of the others, or that none of them imports, is in no circle.
    loop {
        let before = left.clone();
        left.retain(|module, used| {
            used.iter().any(|it| before.contains_key(it))
                && before.values().any(|it| it.contains(module))
        });
        if left.len() == before.len() {
            break;
        }
    }
    assert!(left.is_empty(), "{:?}", left.keys().map(|it| it.join("/")).collect::<Vec<_>>());
}

#[test]
fn the_architecture_table_names_what_each_part_uses() {
    let mut actual = BTreeMap::<String, BTreeSet<String>>::new();
    for (module, used) in imports() {
        let others = used.into_iter().map(|it| it[0].clone()).filter(|it| *it != module[0]);
        actual.entry(module[0].clone()).or_default().extend(others);
    }
    let page = include_str!("../docs/architecture.md");
    let rows = page.lines().skip_while(|line| !line.starts_with("| In `src/`")).skip(2);
    let quoted =
        |cell: &str| cell.split('`').skip(1).step_by(2).map(str::to_owned).collect::<BTreeSet<_>>();
    let stated = rows.take_while(|line| line.starts_with('|')).map(|row| {
        let cells: Vec<&str> = row.split('|').collect();
        (quoted(cells[1]).pop_first().unwrap(), quoted(cells[3]))
    });
    assert_eq!(stated.collect::<BTreeMap<_, _>>(), actual);
}

fn sources() -> BTreeMap<Module, String> {
    let mut modules = BTreeMap::new();
    read_modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut modules);
    modules
}

#[test]
fn the_cache_and_the_queries_know_no_network() {
    let is_core = |module: &Module| module[0] == "query" || module.iter().any(|it| it == "cache");
    for (module, source) in sources().iter().filter(|(module, _)| is_core(module)) {
        let is_network = |path: &Vec<&str>| {
            ["http", "hyper", "kube", "axum"].contains(&path[0])
                || ["net", "client"].contains(&path[1])
        };
        assert_eq!(paths(source).into_iter().find(is_network), None, "{module:?}");
    }
}

#[test]
fn no_two_types_have_one_name() {
    let definition =
        regex::Regex::new(r"(?m)^(?:pub\S* )?(?:struct|enum|trait|type) (\w+)").unwrap();
    let mut homes = BTreeMap::new();
    for (module, source) in sources() {
        for found in definition.captures_iter(&source) {
            assert_eq!(
                homes.insert(found[1].to_owned(), module.clone()),
                None,
                "{} in {module:?}",
                &found[1]
            );
        }
    }
    assert!(homes.len() > 300, "the types were not found");
}
