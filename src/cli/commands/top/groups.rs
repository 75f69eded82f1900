//! The table of `top --by`.

use crate::cli::output::naming::Names;
use crate::cli::output::sheet::{Cell, Sheet};
use crate::model::quantity::Quantity;
use crate::model::query::Kind;
use crate::query::merge::groups::{Bound, Group, Grouping, Standing};

pub const UNUSED_HEADERS: [&str; 2] = ["CPU-UNUSED", "MEMORY-UNUSED"];

pub fn nanos(quantity: &str) -> i128 {
    quantity.parse().map_or(0, Quantity::nanos)
}

/// An amount of CPU and one of memory.
fn cells(quantities: [Option<&str>; 2]) -> [Cell; 2] {
    let [cpu, memory] = Cell::usage(quantities.map(|it| it.map_or(0, nanos)));
    [(quantities[0], cpu), (quantities[1], memory)]
        .map(|(it, cell)| it.map_or(Cell::Unknown, |_| cell))
}

pub fn bound_cells(bounds: [Option<&Bound>; 2]) -> [Cell; 2] {
    cells(bounds.map(|bound| Some(&*bound?.amount)))
}

pub fn unused_cells(group: Option<&Group>) -> [Cell; 2] {
    cells(group.map_or([None; 2], |it| [it.cpu.unused.as_deref(), it.memory.unused.as_deref()]))
}

pub fn percent(bound: Option<&Bound>) -> Cell {
    bound.map_or(Cell::Unknown, |bound| Cell::Amount(bound.percent.into(), "%"))
}

pub fn sheet(kind: Kind, grouping: &Grouping, groups: &[Group], names: &Names) -> Sheet {
    type BoundOf = fn(&Standing) -> Option<&Bound>;
    let (figures, picks): (&[&str], &[BoundOf]) = match kind {
        Kind::Pod => (
            &[
                "PODS",
                "CPU",
                "CPU-REQ",
                "CPU-REQ%",
                "CPU-LIM",
                "CPU-LIM%",
                "MEMORY",
                "MEMORY-REQ",
                "MEMORY-REQ%",
                "MEMORY-LIM",
                "MEMORY-LIM%",
                UNUSED_HEADERS[0],
                UNUSED_HEADERS[1],
            ],
            &[|it| it.requests.as_ref(), |it| it.limits.as_ref()],
        ),
        Kind::Node => (
            &["NODES", "CPU", "CPU-ALLOC", "CPU%", "MEMORY", "MEMORY-ALLOC", "MEMORY%"],
            &[|it| it.allocatable.as_ref()],
        ),
    };
    let row = |group @ Group { key, count, cpu, memory }: &Group| {
        let leading: Vec<&str> = match grouping {
            Grouping::Cluster | Grouping::Name => vec![names.shown(&key.cluster)],
            Grouping::Namespace => vec![&key.namespace],
            Grouping::Workload => vec![&key.namespace, &key.workload],
            Grouping::Label(_) => vec![key.label.as_deref().unwrap_or_default()],
        };
        let mut row: Vec<Cell> = leading.into_iter().map(Cell::text).collect();
        row.push(Cell::Amount(*count as i128, ""));
        for (at, usage) in
            Cell::usage([nanos(&cpu.usage), nanos(&memory.usage)]).into_iter().enumerate()
        {
            row.push(usage);
            for bounds in picks.iter().map(|pick| [pick(cpu), pick(memory)]) {
                row.extend([bound_cells(bounds)[at].clone(), percent(bounds[at])]);
            }
        }
        row.extend(unused_cells(Some(group)).into_iter().filter(|_| kind == Kind::Pod));
        row
    };
    let leading: &[&str] = match grouping {
        Grouping::Cluster | Grouping::Name => &["CLUSTER"],
        Grouping::Namespace => &["NAMESPACE"],
        Grouping::Workload => &["NAMESPACE", "WORKLOAD"],
        Grouping::Label(_) => &["LABEL"],
    };
    Sheet { headers: [leading, figures].concat(), rows: groups.iter().map(row).collect() }
}
