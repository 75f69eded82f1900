//! What a total adds up, and what one pod gives to it. The care that is taken with each pod is that
//! of the HorizontalPodAutoscaler, with its default periods.

use crate::model::pod::{PodDetails, Readiness, Resource, START_SECONDS, Stage};
use crate::model::quantity::{Quantity, QuantityError};
use crate::model::query::{Kind, Series};
use crate::model::selector::Selector;
use crate::model::usage::Sample;
use crate::model::value::Reading;

/// Marks a metric's name as that of a total.
pub const TOTAL_PREFIX: &str = "fleet-total:";

/// A pod that turned unready this soon after its start has never been Ready.
const FIRST_PROBE_SECONDS: i64 = 30;
const ONE: i128 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    Usage(Resource),
    /// Each pod's usage in percent of its requests.
    Utilization(Resource),
    Pods,
    Custom(String),
}

#[derive(Clone, Debug)]
pub struct Total {
    pub measure: Measure,
    /// Only for a resource.
    pub container: Option<String>,
    /// Whether it is then divided among the pods, for FederatedHPA.
    pub is_split: bool,
}

/// What one pod gives.
#[derive(Clone, Copy, Debug)]
pub enum Contribution {
    Counted(Reading),
    /// It is pending or has never been Ready, so it takes no load.
    Idle,
    /// It takes load, but its sample may still show its start.
    Warming,
    Unsampled,
}

impl Measure {
    /// `name` follows the [`TOTAL_PREFIX`].
    pub fn named(name: &str) -> Self {
        let resource = |name: &str| Resource::ALL.into_iter().find(|it| it.name() == name);
        let utilization = || resource(name.strip_suffix("-utilization")?).map(Self::Utilization);
        match resource(name).map(Self::Usage).or_else(utilization) {
            Some(measure) => measure,
            None if name == "pods" => Self::Pods,
            None => Self::Custom(name.to_owned()),
        }
    }

    /// What [`Self::named`] reads, with the prefix.
    pub fn metric(&self) -> String {
        match self {
            Self::Usage(resource) => format!("{TOTAL_PREFIX}{}", resource.name()),
            Self::Utilization(resource) => format!("{TOTAL_PREFIX}{}-utilization", resource.name()),
            Self::Pods => format!("{TOTAL_PREFIX}pods"),
            Self::Custom(name) => format!("{TOTAL_PREFIX}{name}"),
        }
    }

    pub fn resource(&self) -> Option<Resource> {
        match self {
            Self::Usage(resource) | Self::Utilization(resource) => Some(*resource),
            Self::Pods | Self::Custom(_) => None,
        }
    }

    /// The pod metric that it is made from.
    pub fn series(&self) -> Series {
        let Self::Custom(metric) = self else { return Series::Usage(Kind::Pod) };
        let resource: String = Kind::Pod.resource().to_owned();
        Series::Custom { resource, metric: metric.clone(), selector: Selector::default() }
    }
}

impl Total {
    /// What tells it from the other totals of the same pod metric, in a stored key.
    pub fn key(&self) -> String {
        let (container, form) =
            (self.container.as_deref(), if self.is_split { "split" } else { "" });
        format!("{}\0{}\0{form}", self.measure.metric(), container.unwrap_or_default())
    }

    /// `None` if the sample lacks the resource for a container that counts.
    pub fn usage_in(&self, sample: Sample<'_>, pod: &PodDetails) -> Option<Reading> {
        let resource: &str = self.measure.resource()?.name();
        let mut amounts = sample
            .parts(Kind::Pod)
            .filter(|part| self.container.as_ref().is_none_or(|name| name == part.name()))
            // An init container that has finished can linger with half a sample.
            .filter(|part| {
                part.usage().any(|(own, _)| own == resource) || pod.has_container(part.name())
            })
            .map(|part| part.usage().find(|(own, _)| *own == resource)?.1.parse::<Quantity>().ok());
        let first: Quantity = amounts.next()??;
        Some(Reading {
            value: amounts.try_fold(first, |sum, amount| sum.checked_add(amount?).ok())?,
            timestamp: sample.timestamp(),
            window_seconds: Some(sample.window().0 / ONE as i64),
        })
    }

    /// `now` is in Unix seconds. An error says what is wrong with the pod.
    pub fn contribution(
        &self,
        pod: &PodDetails,
        sample: Option<Reading>,
        now: i64,
    ) -> Result<Contribution, String> {
        let request: Option<i128> = match self.measure {
            Measure::Utilization(resource) => Some(self.request(pod, resource)?),
            _ => None,
        };
        if self.measure == Measure::Pods {
            let value = Quantity::from_nanos(if pod.stage == Stage::Running { ONE } else { 0 });
            return Ok(Contribution::Counted(Reading {
                value,
                timestamp: Some(now),
                window_seconds: None,
            }));
        }
        if pod.stage != Stage::Running {
            return Ok(Contribution::Idle);
        }
        let Some(mut reading) = sample else { return Ok(Contribution::Unsampled) };
        if self.measure.resource() == Some(Resource::Cpu)
            && let Some(starting) = still_starting(pod, reading, now)
        {
            return Ok(starting);
        }
        if let Some(request) = request {
            // Rounding down keeps an exact multiple of the target from tipping over it.
            let percent: Option<i128> = reading.value.nanos().checked_mul(100 * ONE);
            let percent: i128 = percent.ok_or(format!("has a {}", QuantityError::OutOfRange))?;
            reading.value = Quantity::from_nanos(percent / request);
        }
        Ok(Contribution::Counted(reading))
    }

    /// In billionths, and above zero.
    fn request(&self, pod: &PodDetails, resource: Resource) -> Result<i128, String> {
        let (name, position): (&str, usize) = (resource.name(), resource as usize);
        let nanos = |amount: Option<Quantity>| amount.map_or(0, Quantity::nanos);
        let is_pod_level: bool =
            self.container.is_none() && pod.own_requests.iter().any(Option::is_some);
        let mut sum: i128 = 0;
        for container in &pod.containers {
            if self.container.as_ref().is_some_and(|picked| *picked != container.name) {
                continue;
            }
            if container.requests[position].is_none() && !is_pod_level {
                return Err(format!("has no {name} request for its container {}", container.name));
            }
            sum = sum.saturating_add(nanos(container.requests[position]));
        }
        if is_pod_level {
            let own: i128 = pod.own_requests[position].map_or(sum, Quantity::nanos);
            sum = own.saturating_add(nanos(pod.overhead[position]));
        }
        if sum > 0 { Ok(sum) } else { Err(format!("requests no {name}")) }
    }
}

/// The burst of CPU at a pod's start is not load, so a new pod counts only from a sample that was
/// taken while it was Ready.
fn still_starting(pod: &PodDetails, sample: Reading, now: i64) -> Option<Contribution> {
    let Some((started, Readiness { is_ready, since })) = pod.started.zip(pod.readiness) else {
        return Some(Contribution::Idle);
    };
    let is_young: bool = now < started + START_SECONDS;
    let sampled_from: i64 =
        sample.timestamp.unwrap_or(now).saturating_sub(sample.window_seconds.unwrap_or(0));
    match is_ready {
        true => (is_young && sampled_from < since).then_some(Contribution::Warming),
        false => (is_young || since < started + FIRST_PROBE_SECONDS).then_some(Contribution::Idle),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::pod::Container;

    const NOW: i64 = 10_000;

    /// The ages of its start and of its readiness, and its containers' CPU requests.
    fn pod(age: i64, (is_ready, ready_age): (bool, i64), requests: &[&str]) -> PodDetails {
        let container = |(number, request): (usize, &&str)| Container {
            name: format!("c{number}"),
            requests: [request.parse().ok(), None],
        };
        PodDetails {
            stage: Stage::Running,
            started: Some(NOW - age),
            readiness: Some(Readiness { is_ready, since: NOW - ready_age }),
            containers: requests.iter().enumerate().map(container).collect(),
            ..PodDetails::default()
        }
    }

    /// `name` may end in `/CONTAINER`. The sample is 5 s old, over 15 s.
    fn gives(name: &str, pod: &PodDetails, usage: &str) -> String {
        let (name, container) =
            name.split_once('/').map_or((name, None), |(a, b)| (a, Some(b.into())));
        let sample = usage.parse().ok().map(|value| Reading {
            value,
            timestamp: Some(NOW - 5),
            window_seconds: Some(15),
        });
        match (Total { measure: Measure::named(name), container, is_split: false })
            .contribution(pod, sample, NOW)
        {
            Ok(Contribution::Counted(reading)) => reading.value.to_string(),
            Ok(other) => format!("{other:?}"),
            Err(cause) => cause,
        }
    }

    #[test]
    fn a_pod_counts_once_it_has_warmed_up() {
        for (name, age, readiness, usage, expected) in [
            ("cpu", 999, (true, 990), "70m", "70m"),
            ("cpu", 60, (true, 20), "70m", "70m"),
            ("cpu", 60, (true, 19), "70m", "Warming"),
            ("cpu", 300, (true, 1), "70m", "70m"),
            ("cpu", 299, (false, 1), "70m", "Idle"),
            ("cpu", 999, (false, 970), "70m", "Idle"),
            ("cpu", 999, (false, 969), "70m", "70m"),
            ("memory", 60, (false, 60), "1Gi", "1Gi"),
            ("qps", 60, (true, 1), "9", "9"),
            ("pods", 60, (false, 60), "", "1"),
            ("cpu", 999, (true, 990), "", "Unsampled"),
        ] {
            let found = gives(name, &pod(age, readiness, &[]), usage);
            assert_eq!(found, expected, "{name} {age} {readiness:?}");
        }
        let pending = PodDetails::default();
        assert_eq!([gives("memory", &pending, "1Gi"), gives("pods", &pending, "")], ["Idle", "0"]);
    }

    #[test]
    fn utilization_needs_requests() {
        let no_request = "has no cpu request for its container c1";
        for (name, containers, [own_cpu, own_memory, overhead], expected) in [
            ("cpu-utilization", &["100m", "40m"], ["", "", "60m"], "50"),
            ("cpu-utilization/c0", &["100m", ""], ["1", "", ""], "70"),
            ("cpu-utilization", &["100m", ""], ["", "", ""], no_request),
            ("cpu-utilization/c1", &["100m", ""], ["1", "", ""], no_request),
            ("cpu-utilization", &["100m", ""], ["650m", "", "50m"], "10"),
            ("cpu-utilization", &["100m", ""], ["", "1Gi", ""], "70"),
            ("cpu-utilization", &["0", "0"], ["", "", ""], "requests no cpu"),
        ] {
            let pod = PodDetails {
                own_requests: [own_cpu.parse().ok(), own_memory.parse().ok()],
                overhead: [overhead.parse().ok(), None],
                ..pod(999, (true, 990), containers)
            };
            assert_eq!(gives(name, &pod, "70m"), expected, "{name} {containers:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_percentage_is_exact_or_just_below(usage in 0..1_i128 << 60, request in 1..1_i128 << 50) {
            let pod = pod(999, (true, 990), &[&format!("{request}n")]);
            let percent: Quantity = gives("cpu-utilization", &pod, &format!("{usage}n")).parse().unwrap();
            prop_assert!((0..request).contains(&(usage * 100 * ONE - percent.nanos() * request)));
        }

        #[test]
        fn a_name_comes_back(name in "(cpu|memory|pods|x)?(-utilization)?") {
            prop_assert_eq!(Measure::named(&name).metric(), format!("{TOTAL_PREFIX}{name}"));
        }
    }
}
