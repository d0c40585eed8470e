//! Draws the sweep as an SVG: two panels over one axis of parallelism, and a line for each rate limit.

use std::collections::BTreeSet;

use crate::results::Point;

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 350.0;
const PANEL_WIDTH: f64 = 350.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 264.0;
/// These colours can be told apart with any kind of colour blindness.
const COLOURS: [&str; 3] = ["#0072b2", "#e69f00", "#009e73"];

struct Panel {
    title: &'static str,
    left: f64,
    value: fn(&Point) -> f64,
    /// From the bottom to the top.
    ticks: Vec<f64>,
    scale: fn(f64) -> f64,
}

/// `points` are in the order of their rate limit, then of their parallelism.
pub fn draw(points: &[Point]) -> String {
    let most = |value: fn(&Point) -> f64| points.iter().map(value).fold(1.0, f64::max);
    let step = 10_f64.powf((most(|it| it.writes_a_second) / 1.2).log10().floor());
    let panels = [
        Panel {
            title: "Node writes a second, in a rollout",
            left: 56.0,
            value: |point| point.writes_a_second,
            ticks: ticks(0.0, most(|it| it.writes_a_second), |tick| tick + step),
            scale: |value| value,
        },
        Panel {
            title: "One report to its label meanwhile (median, ms)",
            left: 486.0,
            value: |point| point.median_ms.max(1.0),
            ticks: ticks(1.0, most(|it| it.median_ms), |tick| tick * 10.0),
            scale: f64::ln,
        },
    ];
    let lines: Vec<_> = (points.chunk_by(|a, b| a.max_qps == b.max_qps))
        .zip(COLOURS.into_iter().cycle())
        .collect();
    let settings: BTreeSet<_> = points.iter().map(|point| point.parallelism).collect();

    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    for panel in &panels {
        panel.draw(&mut svg, &settings, &lines);
    }
    for (place, (line, colour)) in lines.iter().enumerate() {
        let (x, y) = (170.0 + 190.0 * place as f64, HEIGHT - 18.0);
        let limit = line[0].max_qps;
        let note = if limit == 0 { " (no limit)" } else { "" };
        svg.push(dot(x, y, colour));
        let name = format!("--max-qps {limit}{note}");
        svg.push(text(x + 10.0, y + 4.0, "start", &name));
    }
    svg.join("\n") + "\n</svg>\n"
}

impl Panel {
    fn draw(&self, svg: &mut Vec<String>, settings: &BTreeSet<u32>, lines: &[(&[Point], &str)]) {
        let widest = f64::from(settings.last().map_or(2, |&last| last.max(2))).ln();
        let x = |setting: u32| self.left + PANEL_WIDTH * f64::from(setting).ln() / widest;
        let [low, high] = [self.ticks.first(), self.ticks.last()]
            .map(|tick| (self.scale)(tick.copied().unwrap_or(1.0)));
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * ((self.scale)(value) - low) / (high - low);

        let middle = self.left + PANEL_WIDTH / 2.0;
        let title = format!(r#"<tspan font-weight="bold">{}</tspan>"#, self.title);
        svg.push(text(middle, TOP - 20.0, "middle", &title));
        svg.push(text(middle, BOTTOM + 40.0, "middle", "--parallelism"));
        for &tick in &self.ticks {
            let (left, y) = (self.left, y(tick));
            svg.push(format!(
                r#"<path d="M{left} {y:.1}h{PANEL_WIDTH}" stroke="gainsboro"/>"#
            ));
            svg.push(text(left - 10.0, y + 4.0, "end", &tick.to_string()));
        }
        for &setting in settings {
            let name = setting.to_string();
            svg.push(text(x(setting), BOTTOM + 20.0, "middle", &name));
        }
        for (line, colour) in lines {
            let places = (line.iter()).map(|point| (x(point.parallelism), y((self.value)(point))));
            let path = places.clone().map(|(x, y)| format!("{x:.1},{y:.1}"));
            svg.push(format!(
                r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="2"/>"#,
                path.collect::<Vec<_>>().join(" ")
            ));
            svg.extend(places.map(|(x, y)| dot(x, y, colour)));
        }
    }
}

/// The ticks of an axis, from `first` to the first one above `most`.
fn ticks(first: f64, most: f64, next: impl Fn(f64) -> f64) -> Vec<f64> {
    std::iter::successors(Some(first), |&tick| (tick <= most).then(|| next(tick))).collect()
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

fn dot(x: f64, y: f64, colour: &str) -> String {
    format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="4" fill="{colour}"/>"#)
}
