# The prompts of recipe.evaluation.answers=true. A language model wrote them for hyperquant, under the project's licence.
# Each has a short answer, so that one which does not end is the model's fault. Changing them changes every run's figures.
words:
  - What is the capital of Portugal?
  - In one sentence, why does ice float on water?
  - Name three instruments in an orchestra's brass section.
  - Give me one tip for keeping bread fresh.
  - What does a thermostat do? Answer briefly.
  - Write a two-line birthday message for a colleague.
  - "Rewrite this more politely: Send me the report now."
  - "Correct the grammar: She don't have no time for meetings."
  - Suggest a name for a bakery by the sea, and say why in one sentence.
  - What is the difference between weather and climate? Use two sentences.
  - Write a haiku about a train at night.
  - Who wrote Pride and Prejudice?
  - "Sum this up in one sentence: The council met on Tuesday to discuss the old bridge. Engineers said that repairs would take a year. Shop owners feared losing trade, so the vote was put off until May."
  - "Is this review positive or negative? The soup was cold, and we waited an hour for the bill."
  - Give two synonyms of the word careful.
  - Explain to a child, in two sentences, what a volcano is.
  - Write a short text message to say that I will be ten minutes late.
  - Which planet is closest to the Sun?
  - I have eggs, rice and peas. Name one dish that I can cook.
  - Write a subject line for an email that asks to move a dentist's appointment.
  - What do bees collect from flowers?
  - List the four seasons, starting with spring.
  - Write a one-sentence description of a steel water bottle for an online shop.
  - Thanks, that was all I needed. Have a good evening!
  - My laptop will not turn on. What is the first thing to check?
  - Turn this into a question. The museum opens at nine.
  - What is a metaphor? Give one example.
  - Write the opening sentence of a story about a lighthouse keeper.
  - Which is heavier, a litre of water or a litre of air?
  - Describe the taste of a lemon in one sentence.
  - What is 17 + 26?
  - A box holds 12 pencils. How many pencils are in 7 boxes?
  - A shirt costs 40 dollars and is reduced by a quarter. What does it cost now?
  - A bus leaves at 2:15 and the trip takes 50 minutes. When does it arrive?
  - "Solve for x: 3x + 4 = 19."
  - What is the area of a rectangle that is 6 metres by 9 metres?
  - Which number comes next in 2, 4, 8, 16?
  - Is 21 a prime number? Say why in one sentence.
  - What is the average of 4, 10 and 13?
  - All ravens are birds, and all birds have feathers. Do ravens have feathers?
  - Write a Python function that returns the square of a number.
  - Write one line of Python that reverses the string s.
  - Write an SQL query that counts the rows of the table orders.
  - Which shell command shows the current folder?
  - Write a JavaScript function that says whether a number is even.
  - "What does this print? print(len([3, 1, 4]))"
  - "Fix the mistake in this Python line: if x = 3: print(x)"
  - In one sentence, what does git commit do?
  - Write a regular expression that matches exactly five digits.
  - Write a CSS rule that makes all paragraphs blue.
  - "Translate into French: The shop is closed today."
  - "Translate into English: Der Zug kommt um acht Uhr an."
  - ¿Cuál es la capital de México?
  - Quelle est la couleur du ciel par beau temps ?
  - Wie viele Tage hat eine Woche?
  - 请用一句话介绍长城。

json:
  - "Return JSON with the keys name and age: Amira is 34 years old."
  - Return a JSON array of the three primary colours.
  - "Return only JSON with the keys city and country for this sentence: We landed in Oslo, Norway."
  - Write a JSON object for a book, with the keys title, author and year.
  - "Convert to JSON: apples 3, pears 5, plums 0."
  - "Reply in JSON with one key, sentiment: I loved every minute of the concert."
  - Write a JSON array of the even numbers from 2 to 10.
  - "Extract the date and the place as JSON: The fair is on 12 June in the town hall."
  - Write a JSON object with the keys host, port and debug for a test server.
  - "Turn this CSV into a JSON array of objects: id,item / 1,lamp / 2,chair"
  - Write a JSON object that gives the number of legs of a spider, a dog and a hen.
  - "Return JSON with the keys product, quantity and price: two kettles at 25 euros each."
  - Write a JSON object for an error, with the keys code and message.
  - "Fix this so that it is valid JSON: {name: 'Tom', active: yes}"
  - Write a JSON object for a user, with a name and an address that has a street and a city.
  - "Answer in JSON with the keys question and answer: What is 6 times 7?"
  - Return the first three months of the year as a JSON array of strings.
  - "Reply in JSON with the keys language and greeting for this text: Buenos días."
  - Write a JSON object for a task, with the keys title, done and tags.
  - "Return JSON with the keys from, to and minutes: The ferry from Dover to Calais takes 90 minutes."

# Each tool's parameters are strings, and all are required.
tools:
  get_weather:
    description: Gives today's weather in a city.
    parameters: [city]
    prompts:
      - What is the weather in Lisbon?
      - Do I need an umbrella in Glasgow today?
      - Check how warm it is in Nairobi.
      - Is it snowing in Sapporo?
  set_timer:
    description: Starts a timer with a label.
    parameters: [minutes, label]
    prompts:
      - Set a timer for 12 minutes for the pasta.
      - Remind me about the laundry in 45 minutes.
      - Start a timer of 5 minutes called tea.
      - I need a break of 20 minutes. Time it.
  convert_currency:
    description: Converts money between two currencies.
    parameters: [amount, from_currency, to_currency]
    prompts:
      - How much is 100 US dollars in euros?
      - Convert 2500 yen to pounds.
      - What are 40 Swiss francs worth in rupees?
      - Change 75 euros into Canadian dollars.
  send_message:
    description: Sends a text message to a contact.
    parameters: [recipient, body]
    prompts:
      - Tell the office that I am running late.
      - Message the landlord to say that the tap is leaking.
      - Send my sister a message that dinner is at seven.
      - Let the coach know that I cannot come on Friday.
  track_order:
    description: Gives the status of an order.
    parameters: [order_id]
    prompts:
      - Where is my order A1042?
      - Has order 77310 been shipped?
      - Look up the order with the number ZX-58.
      - When will B-2209 arrive?
