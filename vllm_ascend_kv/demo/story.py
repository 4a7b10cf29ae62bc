"""The demo's prompt. The answer is near its start, so only an engine that has the prompt's KV can give it."""

STORY = """\
The lighthouse on Gannet Rock had one keeper, a woman named Marta. Before the winter storms began, Marta hid the \
key to the lamp room inside a blue teapot, because the wind kept blowing it off its hook by the door.

The island was half a mile long and had no trees. It had a stone cottage, a shed for the oil, a rain tank, and a \
small garden behind a wall where cabbages and onions grew. A supply boat came from the mainland every second \
Thursday if the sea allowed it, bringing flour, candles, newspapers and letters. When the sea did not allow it, \
the boat turned back at the harbour mouth, and the newspapers grew two weeks older.

Every day followed the same order. At dawn the lamp was put out and the curtains were drawn around the great lens, \
so that the sun could not shine through it and start a fire. Then the glass was washed, the brass was polished, \
and the oil was carried up one hundred and twelve steps in two cans. At noon the wind, the clouds and the \
barometer went into the log. In the afternoon there was bread to bake and rope to mend. At dusk the lamp was lit \
again, and every three hours through the night the clockwork that turned the lens had to be wound by hand.

In the second week of December the barometer began to fall, and it fell for two days. The gulls left first. The \
seals, which usually lay on the southern ledges, slid into the water and did not come back. By Friday evening the \
waves were breaking over the landing stage, and by midnight the spray was hitting the windows of the tower, ninety \
feet above the sea.

A little after one o'clock the clockwork stopped. A tooth had broken off the largest wheel, and there was no spare \
on the island. The lamp still burned, but a light that stands still is worse than no light at all, for sailors \
tell one lighthouse from another by counting its flashes. Gannet Rock flashed once every ten seconds. A steady \
light meant the harbour, six miles to the north, and any ship that steered for it would run straight onto the reef.

So Marta put her shoulder to the frame and pushed the lens around herself. She set her watch on the sill and \
counted her steps against it until she had found the right pace. She walked in that small circle for six hours. \
When her right shoulder grew numb she turned around and pushed with her back. To stay awake she recited the names \
of all the capes and bays on the coast, from north to south, and then from south to north.

Out in the dark, a fishing boat called the Petrel had lost her mast and most of her hope. Her skipper had no idea \
where he was. Then his son saw a flash through the rain, and counted to ten, and saw another. They knew at once \
that it was Gannet Rock, turned the boat to the north, and reached the harbour just as the sky was turning grey. \
All five of the crew were cold, hungry and alive.

The storm blew itself out on Sunday. The supply boat came four days later with a mechanic, a new brass wheel, and \
a crate that nobody had ordered. It held a smoked ham, a pair of thick woollen socks, a jar of honey, and a note \
with five signatures. The mechanic asked to see the log, expecting many pages. The entry for that night was one \
line long. It said that the wind had been strong from the south-west, that the clockwork needed repair, and that \
the light had been shown as usual."""

QUESTION = "Where did Marta hide the key to the lamp room, and why?"
