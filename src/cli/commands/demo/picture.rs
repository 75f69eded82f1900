//! Draws `demo --outage` a row at a time, with a block for each replica.

/// What one autoscaler read, and what it made of that.
#[derive(Clone, Copy)]
pub struct Reaction {
    pub value: f64,
    pub replicas: usize,
    /// Those of the replicas that are in a lost member.
    pub stranded: usize,
}

pub struct Picture {
    /// The load that one replica should take.
    target: f64,
    /// For each autoscaler, the minutes in which too few replicas worked.
    minutes_short: [u32; 2],
}

impl Picture {
    pub fn new(target: f64) -> Self {
        Self { target, minutes_short: [0; 2] }
    }

    pub fn heading(&self) -> String {
        format!(
            "Two simulated members, and a simulated autoscaler that wants a replica for every {} requests a second.\n\
             Its values come from the real server.  █ a working replica  ░ a replica in the lost member\n\n{}\n{}",
            self.target,
            columns(["", "", "", "with fleet-metrics", "with a plain sum"]),
            columns(["min", "load", "needs", "value  replicas", "value  replicas"]),
        )
    }

    pub fn caption(text: &str) -> String {
        format!("───  {text}")
    }

    /// `reactions` are those with our value and with a plain sum.
    pub fn row(&mut self, minute: u32, load: f64, reactions: [Reaction; 2]) -> String {
        let needed = (load / self.target).ceil() as usize;
        let [ours, plain] = [0, 1].map(|at| {
            let Reaction { value, replicas, stranded } = reactions[at];
            let is_short: bool = replicas - stranded < needed;
            self.minutes_short[at] += u32::from(is_short);
            format!(
                "{value:>5.0}  {}{}",
                bar(replicas, stranded),
                if is_short { "  too few" } else { "" }
            )
        });
        columns([&minute.to_string(), &format!("{load:.0}"), &bar(needed, 0), &ours, &plain])
    }

    pub fn summary(&self) -> String {
        let [ours, plain] = self.minutes_short;
        format!(
            "\nMinutes with too few working replicas: {ours} with fleet-metrics, {plain} with a plain sum."
        )
    }
}

fn bar(replicas: usize, stranded: usize) -> String {
    format!("{}{} {replicas}", "█".repeat(replicas - stranded), "░".repeat(stranded))
}

fn columns([minute, load, needs, ours, plain]: [&str; 5]) -> String {
    format!("{minute:>3}  {load:>4}  {needs:<16} {ours:<35} {plain}")
}
