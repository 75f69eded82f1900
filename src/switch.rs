//! Boolean flags as Kubernetes programs write them: `--name`, `--name=true` or `--name=false`.

use clap::{Arg, ArgAction};

pub trait Switch {
    /// For use in `#[arg(long, switch(false))]`.
    fn switch(self, default: bool) -> Self;
}

impl Switch for Arg {
    fn switch(self, default: bool) -> Self {
        self.value_name("BOOL")
            .action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .default_value(if default { "true" } else { "false" })
            .default_missing_value("true")
            .hide_possible_values(true)
    }
}
