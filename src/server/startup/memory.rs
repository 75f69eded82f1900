//! The value of `--memory-limit`.

use crate::member::context::Pools;
use crate::model::quantity::Quantity;

const SMALLEST: usize = 16 << 20;
/// Version 1 of cgroups writes "no limit" as a number far above this.
const LARGEST: usize = 1 << 50;

pub fn parse(text: &str) -> Result<usize, &'static str> {
    let bytes =
        text.parse::<Quantity>().ok().and_then(|it| (it.nanos() / 1_000_000_000).try_into().ok());
    bytes
        .filter(|it| (SMALLEST..LARGEST).contains(it))
        .ok_or("expected 16Mi or more, such as 512Mi")
}

/// Half of the container's limit. The rest is for connections, the program and the allocator.
pub fn usual(read: impl Fn(&str) -> Option<String>) -> usize {
    let groups: String = read("/proc/self/cgroup").unwrap_or_default();
    let own: &str = groups.lines().find_map(|line| line.strip_prefix("0::")).unwrap_or_default();
    let paths = [&format!("{own}/memory.max"), "/memory.max", "/memory/memory.limit_in_bytes"];
    let limit = paths.into_iter().find_map(|path| read(&format!("/sys/fs/cgroup{path}")));
    let limit = limit.and_then(|text| text.trim().parse::<usize>().ok()).filter(|it| *it < LARGEST);
    limit.map_or(Pools::USUAL_LIMIT, |limit| (limit / 2).max(SMALLEST))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_half_of_the_containers_limit() {
        for (path, content, mebibytes) in [
            ("/sys/fs/cgroup/memory.max", "536870912\n", 256),
            ("/sys/fs/cgroup/pod/own/memory.max", "536870912\n", 256),
            ("/sys/fs/cgroup/memory.max", "max\n", 1_024),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "268435456\n", 128),
            ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n", 1_024),
        ] {
            let read = |asked: &str| match asked {
                "/proc/self/cgroup" => Some("0::/pod/own\n".to_owned()),
                _ => (asked == path).then(|| content.to_owned()),
            };
            assert_eq!(usual(read) >> 20, mebibytes, "{path}");
        }
        assert!(
            parse("1Gi") == Ok(1 << 30)
                && ["512", "-1Gi", "1E", "1GB"].iter().all(|it| parse(it).is_err())
        );
    }
}
