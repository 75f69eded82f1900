//! What the manual promises, checked against one run. It knows the script and the history, and
//! nothing of the cache.

use std::collections::HashMap;
use std::ops::Range;

use super::cluster::{BASE, Habit, SILENCE, SLOWNESS, SeenRequest, Trouble};
use super::run::{SeenAnswer, Transcript};
use super::script::{Pod, Script, ScriptStep, brief};
use crate::model::failure::Failure;
use crate::model::query::{Api, Query};
use crate::query::request::QueryError;
use crate::simulation::replica::NAMES;

type Complaint = Result<(), String>;

macro_rules! require {
    ($holds:expr, $($words:tt)+) => {
        $holds.then_some(()).ok_or_else(|| format!($($words)+))?
    };
}

/// A failure is believed for this long, and members are asked at least this rarely.
const BELIEF: u64 = 20_000;
/// The longest pause before a broken watch is tried again.
const RETRY: u64 = 11_000;
/// A probe's turn and its round trip.
const SETTLING: u64 = 3_000;

fn overlaps(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

struct Model<'a> {
    script: &'a Script,
    max_age: u64,
    max_stale: u64,
    faults: Vec<(usize, Trouble, Range<u64>)>,
    /// When each member's watch was broken.
    blind: Vec<(usize, Range<u64>)>,
    lives: Vec<(&'a Pod, Range<u64>)>,
    crowds: Vec<u64>,
    restart: u64,
    /// For a query and a member: when the last reading that a caller saw was taken, and when it saw it.
    given: HashMap<(&'a Query, usize), (u64, u64)>,
    /// The last answer to each query that was neither estimated nor refused.
    whole: HashMap<&'a Query, &'a SeenAnswer>,
}

pub fn check(script: &Script, history: &Transcript) -> Complaint {
    let mut model = Model::new(script);
    for answer in &history.answers {
        let place = |complaint: String| {
            format!("{} at {}: {complaint}", brief(&answer.query), answer.asked)
        };
        model.check_answer(answer).map_err(place)?;
    }
    let last_ask: u64 = history.answers.last().map_or(0, |answer| answer.asked);
    for (member, name) in NAMES.iter().enumerate() {
        let own = history.requests.iter().filter(|request| request.member == member);
        // A new server knows nothing of the old one's requests.
        let (before, after): (Vec<&SeenRequest>, Vec<&SeenRequest>) =
            own.partition(|it| it.sent < model.restart);
        for requests in [before, after] {
            model
                .check_requests(&requests, last_ask)
                .map_err(|complaint| format!("{name} {complaint}"))?;
        }
    }
    Ok(())
}

impl<'a> Model<'a> {
    fn new(script: &'a Script) -> Self {
        let mut model = Self {
            script,
            max_age: script.settings.max_age.as_millis() as u64,
            max_stale: script.settings.max_stale.as_millis() as u64,
            faults: Vec::new(),
            blind: Vec::new(),
            lives: script.pods.iter().map(|pod| (pod, 0..u64::MAX)).collect(),
            crowds: Vec::new(),
            restart: u64::MAX,
            given: HashMap::new(),
            whole: HashMap::new(),
        };
        for (position, (time, event)) in script.events.iter().enumerate() {
            let until = |ends: &dyn Fn(&ScriptStep) -> bool| {
                *time
                    ..script.events[position + 1..]
                        .iter()
                        .find(|(_, it)| ends(it))
                        .map_or(u64::MAX / 2, |it| it.0)
            };
            match event {
                ScriptStep::Create(pod) => model.lives.push((pod, *time..u64::MAX)),
                ScriptStep::Delete(pod) => {
                    model.lives.iter_mut().find(|(own, _)| own.name == pod.name).unwrap().1.end =
                        *time;
                }
                ScriptStep::Fail(member, Some(fault)) => {
                    let span =
                        until(&|it| matches!(it, ScriptStep::Fail(own, None) if own == member));
                    model
                        .blind
                        .extend((*fault == Trouble::Unreachable).then(|| (*member, span.clone())));
                    model.faults.push((*member, *fault, span));
                }
                ScriptStep::Watch(member, false) => {
                    model.blind.push((
                        *member,
                        until(&|it| matches!(it, ScriptStep::Watch(own, true) if own == member)),
                    ));
                }
                ScriptStep::Crowd => model.crowds.push(*time),
                ScriptStep::Restart => model.restart = *time,
                _ => {}
            }
        }
        model
    }

    /// Whether a fault of that member that `is_meant` lasted into `span`, or ended `after` it began.
    fn had(
        &self,
        member: usize,
        span: &Range<u64>,
        after: impl Fn(Trouble) -> Option<u64>,
    ) -> bool {
        self.faults.iter().filter(|(own, ..)| *own == member).any(|(_, fault, lasted)| {
            after(*fault).is_some_and(|after| overlaps(&(lasted.start..lasted.end + after), span))
        })
    }

    /// Whether anything excuses a warning about that member.
    fn is_troubled(&self, member: usize, span: &Range<u64>) -> bool {
        let lingers = |fault: Trouble| match fault {
            Trouble::Hangs => SILENCE + BELIEF,
            Trouble::Slow => SLOWNESS,
            Trouble::Throttles(seconds) => seconds * 1000,
            Trouble::Forgets => self.max_age,
            _ => 0,
        };
        self.had(member, span, |fault| Some(lingers(fault) + SETTLING))
            || self.crowds.iter().any(|at| overlaps(&(*at..at + SETTLING), span))
    }

    fn has_forgotten(&self, member: usize, span: &Range<u64>, within: u64) -> bool {
        self.had(member, span, |fault| (fault == Trouble::Forgets).then_some(within + 1))
    }

    fn is_blind(&self, member: usize, span: &Range<u64>) -> bool {
        let lingers = |lasted: &Range<u64>| overlaps(&(lasted.start..lasted.end + RETRY), span);
        self.blind.iter().any(|(own, lasted)| *own == member && lingers(lasted))
    }

    /// Whether the server is sure to know that the member runs pods in `shop`.
    fn runs_pods(&self, member: usize, span: &Range<u64>) -> bool {
        let lasts = |life: &Range<u64>| life.start == 0 && life.end >= span.end;
        self.lives
            .iter()
            .any(|(pod, life)| pod.member == member && pod.namespace == "shop" && lasts(life))
    }

    /// When the last reading of that member was taken that this life of the server has served.
    fn gave(&self, answer: &'a SeenAnswer, member: usize) -> Option<u64> {
        let (taken, seen) = *self.given.get(&(&answer.query, member))?;
        (seen <= answer.asked && (taken >= self.restart) == (answer.asked >= self.restart))
            .then_some(taken)
    }

    fn check_answer(&mut self, answer: &'a SeenAnswer) -> Complaint {
        let span: Range<u64> = answer.asked..answer.ended + 1;
        let timeout: u64 = self.script.settings.member_timeout.as_millis() as u64;
        require!(answer.ended - answer.asked <= timeout + 1, "it waited until {}", answer.ended);
        let (items, words): (&[(String, i128)], String) = match &answer.seen {
            Ok(seen) => (&seen.value, seen.warnings.join(" ")),
            Err(QueryError::NotFound(warnings)) => (&[], warnings.join(" ")),
            Err(error) => (&[], error.to_string()),
        };
        let is_refused: bool = answer.kind() == "refused";
        let mut is_anyone_named: bool = false;
        for (member, name) in NAMES[..self.script.members.len()].iter().enumerate() {
            let is_named: bool = words.split("member").skip(1).any(|rest| {
                let list =
                    rest.trim_start_matches('s').split([' ', ',']).filter(|it| !it.is_empty());
                list.take_while(|word| NAMES.contains(word)).any(|word| word == *name)
            });
            is_anyone_named |= is_named;
            require!(
                !is_named || self.is_troubled(member, &span),
                "{name} is blamed while it is well"
            );
            if is_refused && is_named {
                continue;
            }
            let place = |complaint: String| format!("{name}: {complaint}");
            match answer.query.kind() {
                Some(_) => self.check_pods(answer, member, items, is_named).map_err(place)?,
                None if is_refused => {}
                None if answer.kind() == "estimated"
                    && (is_named || answer.query.api() == Api::Custom) => {}
                None => self.check_value(answer, member, items, is_named).map_err(place)?,
            }
        }
        require!(is_anyone_named || !is_refused, "it is refused, and no member is named");
        match answer.kind() {
            "refused" => Ok(()),
            "estimated" if is_anyone_named => self.check_estimate(answer, items),
            "estimated" => Err("it is estimated, and no member is named".to_owned()),
            _ => {
                self.whole.insert(&answer.query, answer);
                Ok(())
            }
        }
    }

    /// A Service's sum does not fall, unless a member has taken its part back.
    fn check_estimate(&self, answer: &SeenAnswer, items: &[(String, i128)]) -> Complaint {
        let Some(last) = self.whole.get(&answer.query) else {
            return Err("nothing was known".to_owned());
        };
        require!(
            (last.asked >= self.restart) == (answer.asked >= self.restart),
            "nothing was known"
        );
        let since: Range<u64> = last.asked..answer.ended + 1;
        let has_denial =
            (0..NAMES.len()).any(|member| self.has_forgotten(member, &since, self.max_stale));
        if let (Ok(last), Api::Custom, false) = (&last.seen, answer.query.api(), has_denial) {
            require!(items[0].1 >= last.value[0].1, "it fell from {}", last.value[0].1);
        }
        Ok(())
    }

    /// `value` is one more than the time at which it was taken.
    fn check_age(
        &mut self,
        answer: &'a SeenAnswer,
        member: usize,
        value: i128,
        is_named: bool,
    ) -> Complaint {
        let taken: u64 = value as u64 - 1;
        let allowed: u64 = if is_named { self.max_stale } else { self.max_age };
        require!(taken + allowed >= answer.asked, "a reading of {taken} is too old");
        self.given.insert((&answer.query, member), (taken, answer.ended));
        Ok(())
    }

    fn check_pods(
        &mut self,
        answer: &'a SeenAnswer,
        member: usize,
        items: &[(String, i128)],
        is_named: bool,
    ) -> Complaint {
        let (query, lag) = (&answer.query, self.script.members[member].lag);
        let span: Range<u64> = answer.asked..answer.ended + 1;
        // What an adapter says that it does not have can be missed only by a server that had it, and
        // a batch that is short of pods takes the place of one that was not.
        let has_had: bool = self.script.members[member].habit != Habit::Halves
            && self.gave(answer, member).is_some_and(|at| at + self.max_stale > span.end);
        let may_deny: bool =
            query.api() == Api::Custom && self.has_forgotten(member, &span, self.max_age);
        let gave: u64 = self.gave(answer, member).unwrap_or(0);
        for (pod, life) in self.lives.clone().into_iter().filter(|(pod, _)| pod.member == member) {
            let is_picked: bool = query.namespace.as_deref() == Some(pod.namespace)
                && query.pick.admits(&pod.name, &pod.labels);
            let Some((_, value)) = items.iter().find(|(name, _)| *name == pod.name) else {
                let is_settled: bool =
                    life.start == 0 || life.start + self.max_age.max(lag) < span.start;
                let is_due: bool = is_picked && is_settled && life.end >= span.end;
                let is_excused: bool =
                    is_named || may_deny && !(has_had && life.start < gave.saturating_sub(lag));
                require!(!is_due || is_excused, "{} is silently missing", pod.name);
                continue;
            };
            require!(is_picked, "{} was not asked for", pod.name);
            let is_known_gone: bool = life.end.saturating_add(lag) < span.start
                && !self.is_blind(member, &(life.end..span.end));
            require!(!is_known_gone, "{} was deleted", pod.name);
            self.check_age(answer, member, *value, is_named)?;
        }
        Ok(())
    }

    fn check_value(
        &mut self,
        answer: &'a SeenAnswer,
        member: usize,
        items: &[(String, i128)],
        is_named: bool,
    ) -> Complaint {
        let (traits, span) = (&self.script.members[member], answer.asked..answer.ended + 1);
        let value_of =
            |wanted: &str| items.iter().find(|(name, _)| name == wanted).map_or(0, |it| it.1);
        let (gave, runs_pods) =
            (self.gave(answer, member).is_some(), self.runs_pods(member, &span));
        let is_external: bool = answer.query.api() == Api::External;
        let part: i128 = match (is_external, traits.has_own_queue) {
            (false, _) => value_of("web") / BASE.pow(member as u32) % BASE,
            (true, true) => value_of(&member.to_string()),
            // Any member's reading of the shared queue serves, and the newest is the greatest.
            (true, false) if traits.has_series && !is_named && !self.is_troubled(member, &span) => {
                let taken: i128 = value_of("shared");
                require!(
                    taken > 0 && taken as u64 + self.max_age > answer.asked,
                    "the shared queue reads {taken}"
                );
                return Ok(());
            }
            (true, false) => return Ok(()),
        };
        if part > 0 {
            return self.check_age(answer, member, part, is_named);
        }
        let is_unreached: bool = self.faults.iter().any(|(own, fault, lasted)| {
            (*own, *fault) == (member, Trouble::Unreachable)
                && lasted.contains(&self.restart)
                && (self.restart..lasted.end).contains(&span.start)
                && lasted.end > span.end
        });
        let denies: bool =
            self.has_forgotten(member, &span, if is_named { self.max_stale } else { self.max_age });
        let is_allowed: bool = match (is_named, traits.has_series) {
            _ if is_unreached => is_external && is_named,
            (_, false) => true,
            _ if denies => !(gave && runs_pods && self.is_still_forgetful(answer, member)),
            (false, true) => false,
            // A later denial may have wiped out the memory of what it gave.
            (true, true) => {
                (is_external || !runs_pods)
                    && (!gave || self.has_forgotten(member, &span, u64::MAX / 4))
            }
        };
        require!(is_allowed, "its share is missing from the value");
        Ok(())
    }

    /// Whether its last value is still young enough to serve, or its adapter still lists nothing.
    fn is_still_forgetful(&self, answer: &'a SeenAnswer, member: usize) -> bool {
        let taken: u64 = self.gave(answer, member).unwrap_or(0);
        let covers = |lasted: &Range<u64>| {
            lasted.start >= taken && lasted.start <= answer.asked && lasted.end > answer.ended
        };
        let mut own = self.faults.iter().filter(|(own, fault, lasted)| {
            (*own, *fault) == (member, Trouble::Forgets) && lasted.end > taken
        });
        taken + self.max_stale > answer.ended + 1
            || own.next().is_some_and(|(.., lasted)| covers(lasted))
    }

    fn check_requests(&self, requests: &[&SeenRequest], last_ask: u64) -> Complaint {
        let settings = &self.script.settings;
        let (mut tokens, mut counted_at) = (f64::from(settings.burst), 0);
        for request in requests {
            tokens = (tokens + (request.sent - counted_at) as f64 * settings.qps / 1000.0)
                .min(settings.burst.into())
                - 1.0;
            counted_at = request.sent;
            require!(tokens > -0.05, "got more than its rate at {}", request.sent);
            // No pause of a script is above 100 s, and the next ask is awaited for 15 s more.
            require!(request.sent <= last_ask + 115_000, "is still asked at {}", request.sent);
        }
        Api::ALL.into_iter().try_for_each(|api| {
            let own: Vec<&SeenRequest> =
                requests.iter().copied().filter(|it| it.query.api() == api).collect();
            check_retry_after(&own).and_then(|()| check_probes(&own))
        })
    }
}

fn check_retry_after(requests: &[&SeenRequest]) -> Complaint {
    for request in requests {
        let Some((told, Some(Failure::Throttled(wait)))) = &request.ending else { continue };
        let quiet: Range<u64> = told + 1..told + wait.as_millis() as u64;
        let early: Option<&&SeenRequest> =
            requests.iter().find(|other| quiet.contains(&other.sent));
        require!(early.is_none(), "was asked again during a Retry-After: {early:?}");
    }
    Ok(())
}

/// Once three queries that worked before have got 503 in a row, only probes may follow.
fn check_probes(requests: &[&SeenRequest]) -> Complaint {
    let is_down =
        |request: &SeenRequest| matches!(&request.ending, Some((_, Some(it))) if it.has_code(503));
    let mut start: usize = 0;
    for run in requests.chunk_by(|a, b| is_down(a) == is_down(b)) {
        let earlier: &[&SeenRequest] = &requests[..start];
        start += run.len();
        // A request from before the outage may still bring an answer.
        let calm: u64 = earlier
            .iter()
            .map(|it| it.ending.as_ref().map_or(u64::MAX, |it| it.0))
            .max()
            .unwrap_or(0);
        let has_worked = |position: usize| {
            let last =
                earlier.iter().chain(&run[..position]).rfind(|it| it.query == run[position].query);
            last.is_none_or(|last| matches!(last.ending, Some((_, None))))
        };
        let is_narrow =
            |request: &SeenRequest| request.query.pick != crate::model::query::Pick::All;
        let mut witnesses = (0..run.len()).filter(|at| {
            is_down(run[*at]) && is_narrow(run[*at]) && run[*at].sent >= calm && has_worked(*at)
        });
        let Some((known, _)) = witnesses.nth(2).and_then(|third| run[third].ending.clone()) else {
            continue;
        };
        let probes: Vec<u64> = run.iter().map(|it| it.sent).filter(|sent| *sent > known).collect();
        // A probe may wait for the rate limiter, and so come close to the next.
        let is_hasty = |three: &&[u64]| three[2] - three[0] < 1_000;
        let hasty: Option<&[u64]> = probes.windows(3).find(is_hasty);
        require!(hasty.is_none(), "got more than one probe a second: {hasty:?}");
    }
    Ok(())
}
