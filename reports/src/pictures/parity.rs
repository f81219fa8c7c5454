//! Cases against backends and transports.

use super::phrases::{SIMULATED, basis};
use crate::{
    drawing::{
        canvas::{Align, Area, Canvas, Point, columns, largest},
        colour::{ALARM, BACKGROUND, BLUE, BLUE_TINT, GREY, GRID},
        font::{BODY, HEADING, SMALL},
        page::{CONTENT_X, Origin, Page},
        units::counted,
    },
    records::{Entry, distinct, grouped},
    schema::Parity,
};

const ROW_HEIGHT: f64 = 28.0;
/// More would leave no room for a verdict in words, so the rest go in a further table.
const MAX_COLUMNS: usize = 6;

fn column(parity: &Parity) -> [&str; 3] {
    [&parity.backend, &parity.transport, &parity.against]
}

pub fn draw(entries: &[Entry<Parity>]) -> Canvas {
    let origin = Origin::of(entries);
    let cases = grouped(entries.iter().map(|it| &**it), |it| (it.case.clone(), it.model.clone()));
    let headings = distinct(entries.iter().map(|it| column(it)));
    let equal = entries.iter().filter(|it| it.equal).count();
    let finding = format!(
        "Equal in every bit: {equal} of {} made. Not run: {}. This holds for identical reduced \
         gradients.",
        counted(entries.len(), "check"),
        cases.len() * headings.len() - entries.len(),
    );
    let mut page = Page::new("Parity across layouts, backends and transports", &finding, &origin);
    if equal < entries.len() {
        page.warn(&format!("BITS DIFFER in {}.", counted(entries.len() - equal, "check")));
    }
    for headings in headings.chunks(MAX_COLUMNS) {
        grid(&mut page, &cases, headings);
    }
    let method = format!(
        "Each case runs its steps under its layout, and the result is compared bit for bit with \
         the reference named over the column. A check is measured, or {SIMULATED}, and shows the \
         start of its digest where there is room."
    );
    let scope = "A trainer that adds gradients up in another order hands the optimizer other bits, \
                 and will get other bits back.";
    page.finish(&[("Method", &method), ("Scope", scope)], &origin)
}

fn grid(page: &mut Page, cases: &[Vec<&Parity>], headings: &[[&str; 3]]) {
    let detail = |it: &Parity| {
        let size = [counted(it.ranks.0, "rank"), counted(it.steps.0, "step")].join(", ");
        format!("{}, {}, {size}", it.model, it.layout)
    };
    let name_width = largest(cases.iter().map(|it| BODY.width(&it[0].case))).min(260.0);
    let detail_width = largest(cases.iter().map(|it| SMALL.width(&detail(it[0])))).min(320.0);
    let name = [CONTENT_X[0], CONTENT_X[0] + name_width];
    let details = [name[1] + 18.0, name[1] + 18.0 + detail_width];
    let places = columns([details[1] + 18.0, CONTENT_X[1]], headings.len(), 6.0);
    let canvas = &mut page.canvas;
    for ([backend, transport, against], &[left, right]) in headings.iter().zip(&places) {
        let (x_range, heading) = ([left + 8.0, right], format!("{backend}, {transport}"));
        canvas.text(x_range, page.y + 14.0, Align::Left, HEADING, &heading);
        canvas.text(x_range, page.y + 34.0, Align::Left, SMALL, &format!("against {against}"));
    }
    page.y += 48.0;
    for case in cases {
        let y = page.y + ROW_HEIGHT / 2.0;
        canvas.horizontal_line(CONTENT_X, page.y, GRID);
        canvas.text(name, y, Align::Left, BODY, &case[0].case);
        canvas.text(details, y, Align::Left, SMALL, &detail(case[0]));
        for (heading, &x_range) in headings.iter().zip(&places) {
            let area = Area::new(x_range, [page.y + 2.0, page.y + ROW_HEIGHT - 1.0]);
            cell(canvas, area, case.iter().copied().find(|it| column(it) == *heading));
        }
        page.y += ROW_HEIGHT;
    }
    page.y += 10.0;
}

/// The three outcomes differ in sign, word and lightness, as well as in colour.
fn cell(canvas: &mut Canvas, area: Area, check: Option<&Parity>) {
    const DASH: &[Point] = &[(-4.0, 0.0), (4.0, 0.0)];
    const TICK: &[Point] = &[(-5.0, 0.0), (-1.5, 4.0), (5.0, -5.0)];
    const CROSS: &[Point] = &[(-4.5, -4.5), (4.5, 4.5), (0.0, 0.0), (4.5, -4.5), (-4.5, 4.5)];
    let (ground, ink, sign, word, style) = match check.map(|it| it.equal) {
        None => (BACKGROUND, GREY, DASH, "not run", SMALL),
        Some(true) => (BLUE_TINT, BLUE, TICK, "equal", BODY),
        Some(false) => (ALARM, BACKGROUND, CROSS, "DIFFERS", BODY.strong().coloured(BACKGROUND)),
    };
    let y = (area.top + area.bottom) / 2.0;
    canvas.fill(area, ground);
    canvas.line(
        &Vec::from_iter(sign.iter().map(|at| (area.left + 14.0 + at.0, y + at.1))),
        2.0,
        ink,
    );
    let x_range = [area.left + 28.0, area.right - 6.0];
    canvas.text(x_range, y, Align::Left, style, word);
    let Some(check) = check else { return };
    let room = x_range[1] - x_range[0] - style.width(word) - 6.0;
    let (basis, terse) = (basis(check.simulated), if check.simulated { "sim." } else { "" });
    // Judged by a wide digest, so that a whole column makes the same choice.
    let note = if SMALL.width(&format!("{basis} · 44444444")) <= room {
        format!("{basis} · {}", check.short_digest())
    } else {
        if SMALL.width(basis) <= room { basis } else { terse }.into()
    };
    let style = if check.equal { SMALL } else { SMALL.coloured(BACKGROUND) };
    canvas.text([x_range[1] - room, x_range[1]], y, Align::Right, style, &note);
}
